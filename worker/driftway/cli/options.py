"""Parameters that many commands share."""

from typing import Annotated

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Queues = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Serve only this queue; repeat for more."),
]
