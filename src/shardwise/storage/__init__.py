"""Holding bytes on a memory tier."""
