"""`dw step:*`: retry a waiting activity, or give its outcome."""

import typer

from driftway.cli import actions

commands = typer.Typer()
actions.add_group(commands, "step")
