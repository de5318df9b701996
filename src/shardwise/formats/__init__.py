"""Checkpoint files, anyone's, as named arrays that are read by slice. It needs no torch."""
