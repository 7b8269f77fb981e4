"""Find and run a command, and turn its errors into one line and an exit status."""

import importlib
import re
from collections.abc import Sequence
from typing import Annotated, Final

import typer

from driftway.cli import output
from driftway.model.errors import (
    DriftwayError,
)
from driftway.process import terminal
from driftway.process.exit_status import status_of

GROUPS: Final = (
    "demo",
    "dev",
    "worker",
    "queue",
    "workflow",
    "step",
    "message",
    "activity",
    "batch",
    "schedule",
    "check",
    "lock",
    "patches",
    "rollout",
    "console",
    "db",
    "doctor",
)
"""The modules of this package that have `commands = typer.Typer()`, in the order of the help.

`dw db` and `dw db:anything` import the module `db` and no other.
"""

_NEGATIVE = re.compile(r"-([\d.][\d.e+-]*|inf|infinity|nan)", re.IGNORECASE)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        output.say(f"dw {version('driftway')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Durable Python workflows whose code can change while they run."""


def application(command: str = "") -> typer.Typer:
    """Build the app with this command's group or, for help and misspelt names, every group."""
    group = command.partition(":")[0]
    app = typer.Typer(
        callback=_root,
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    for name in [group] if group in GROUPS else () if command == "--version" else GROUPS:
        app.add_typer(importlib.import_module(f"driftway.cli.{name}").commands)
    return app


def run(args: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    command = typer.main.get_command(application(args[0]))
    # The parser would take -5 for an option. A leading space stops that, and keeps the number.
    args = [f" {arg}" if _NEGATIVE.fullmatch(arg) else arg for arg in args]
    try:
        return command.main(args, "dw", standalone_mode=False) or 0
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        message = error.format_message()
        stop = "" if message.endswith((".", "?")) else "."
        terminal.print_error(
            f"{message}{stop} See `{context.command_path if context else 'dw'} --help`."
        )
        return error.exit_code
    except (DriftwayError, TimeoutError) as error:
        terminal.print_error(str(error))
        return status_of(error)
