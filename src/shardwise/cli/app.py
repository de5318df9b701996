"""The list of commands, and how their failures reach the user."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import typer

from shardwise.cli.finetune import finetune

_FAILED = 1
_MISUSED = 2
_INTERRUPTED = 130

# Typer exports no UsageError, and its versions define it in different modules.
_UsageError: Any = typer.BadParameter.__base__

# Rich's help table cuts long flag names short at 80 columns.
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(finetune)


@app.callback()
def _commands() -> None:
    """Train every weight of a model that does not fit its GPU."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A failure is one line on standard error."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        status = app(arguments or ["--help"], prog_name="shardwise", standalone_mode=False)
    except _UsageError as error:
        _print_error(error.format_message())
        return _MISUSED
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        if os.environ.get("SHARDWISE_TRACEBACK") == "1":
            raise
        _print_error(str(error) or type(error).__name__)
        return _FAILED
    if status == _INTERRUPTED:
        print("interrupted", file=sys.stderr)
    return int(status or 0)


def _print_error(message: str) -> None:
    print("error:", " ".join(message.split()), file=sys.stderr)
