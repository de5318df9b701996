"""Torch's distributed checkpoints, which with a manifest are also ours."""
