"""`dw message:*`: set aside a message that blocks a run, and restore or discard it."""

import typer

from driftway.cli import actions

commands = typer.Typer()
actions.add_group(commands, "message")
