"""The `shardwise` command: argument parsing and display.

Commands import torch and transformers only once they run, so that `--help` is instant.
"""

from shardwise.cli.app import main

__all__ = ["main"]
