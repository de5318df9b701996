"""Fit a job to a machine, from the model's config alone."""
