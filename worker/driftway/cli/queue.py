"""`dw queue:list`."""

import typer
from msgspec.json import encode

from driftway.cli import output
from driftway.cli.calling import with_database
from driftway.cli.options import AsJson
from driftway.operations.queues import Lane, lanes

commands = typer.Typer()

_COUNTS = ("workers", "demand", "ready", "running", "soon", "blocked", "unserved")


def _row(lane: Lane) -> tuple[str, ...]:
    counts = (f"{getattr(lane, name):,}" for name in _COUNTS)
    return lane.queue, lane.marker or "-", *counts, f"{lane.age:,.0f} s" if lane.ready else "-"


@commands.command("queue:list")
def list_queues(as_json: AsJson = False) -> None:
    """Show the demand on each queue and marker, as an autoscaler sees it."""
    found = with_database(lanes)
    if as_json:
        output.say_json(encode(found))
    elif found:
        head = ("QUEUE", "MARKER", *map(str.upper, _COUNTS), "OLDEST")
        output.say_all(output.table([head, *map(_row, found)]))
    else:
        output.say("No workers and no open runs.")
