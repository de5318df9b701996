"""Saving, loading and gathering a model with its optimizer, under any sharding."""
