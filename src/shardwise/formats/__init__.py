"""Checkpoint files, anyone's, as named arrays that are read by slice.

Torch is imported only to decode compact state, and to find a Hugging Face model's order.
"""
