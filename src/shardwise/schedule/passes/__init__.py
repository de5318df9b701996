"""Keeps gradients between the passes of one step, for an optimizer that wraps another."""
