"""Register the subcommands, and turn their exceptions into one-line errors."""

import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from shardwise import __version__
from shardwise.cli import checkpoint
from shardwise.cli.command import Command
from shardwise.cli.doctor import doctor
from shardwise.cli.failure import fail
from shardwise.cli.finetune import finetune
from shardwise.cli.help_groups import GroupedCommand
from shardwise.cli.plan import plan
from shardwise.errors import explain

_FAILED = 1
_MISUSED = 2
_INTERRUPTED = 130

# Typer exports no UsageError, and its versions define it in different modules.
_UsageError: Any = typer.BadParameter.__base__

# Rich's help table cuts long flag names short at 80 columns.
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command(cls=GroupedCommand)(finetune)
app.command(cls=GroupedCommand)(plan)
app.command()(doctor)
app.add_typer(checkpoint.app, name="checkpoint")
for _registered in (*app.registered_commands, *checkpoint.app.registered_commands):
    if _registered.cls is not GroupedCommand:
        _registered.cls = Command


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"shardwise {__version__}")
        raise typer.Exit


@app.callback()
def _commands(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version and exit.", is_eager=True, callback=_show_version
        ),
    ] = False,
) -> None:
    """Train every weight of a model that does not fit its GPU."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A failure is one line on standard error."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        status = app(arguments or ["--help"], prog_name="shardwise", standalone_mode=False)
    except _UsageError as error:
        return fail(_MISUSED, _error_line(error.format_message()))
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        if os.environ.get("SHARDWISE_TRACEBACK") == "1":
            raise
        return fail(_FAILED, _error_line(_message(error)))
    return fail(status, "interrupted" if status == _INTERRUPTED else None) if status else 0


def _message(error: Exception) -> str:
    """Our own errors already name their cause. A library's may hold it only in `__cause__`."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals.get("__name__", "").partition(".")[0] == "shardwise"
    return str(error) if is_ours and str(error) else explain(error)


def _error_line(message: str) -> str:
    return " ".join(["error:", *message.split()])
