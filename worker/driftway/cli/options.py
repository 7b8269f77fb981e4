"""Parameters that many commands share."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from driftway.process.logs import Level

AsJson = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Queues = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Serve only this queue; repeat for more."),
]
AppNames = Annotated[
    list[str],
    Argument(
        metavar="APP...",
        envvar="DW_APP",
        help="Modules or packages, such as shop.orders, shop/orders.py or shop.",
    ),
]
Accept = Annotated[
    list[str] | None,
    Option(metavar="ID", help="Do not fail on this finding; repeat for more. It is logged."),
]
Operator = Annotated[
    str | None, Option(metavar="NAME", help="Who to log; by default DW_OPERATOR or user@host.")
]
Strict = Annotated[
    bool, Option("--strict", help="Also fail a run whose arguments or timers would change.")
]
LockFile = Annotated[
    Path | None, Option(metavar="PATH", help="The lock file, if it is not ./driftway.lock.")
]
WorkflowType = Annotated[
    str, Argument(metavar="TYPE", help="The name of a workflow or an activity.")
]
Args = Annotated[
    list[str] | None,
    Argument(metavar="JSON", help="One for each argument: JSON, @path, or - for standard input."),
]
Kwargs = Annotated[
    str | None, Option(metavar="JSON", help="An object of keyword arguments, for a plain task.")
]
RunQueue = Annotated[
    str | None, Option(metavar="NAME", help="By default, the one that the workflow declares.")
]
RunTimeout = Annotated[
    float | None, Option(metavar="SECONDS", help="Close the run as timed_out after this long.")
]
Priority = Annotated[
    int | None, Option(metavar="N", help="From -100 to 100; higher goes first. By default, 0.")
]
LimitKey = Annotated[
    str | None, Option(metavar="KEY", help="Groups runs, as by tenant, for a fair share.")
]
NewAttributes = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="A search attribute; repeat for more.")
]
MessageId = Annotated[
    str | None, Option(metavar="ID", help="A second message with this id is not delivered.")
]
RequestId = Annotated[
    str | None, Option(metavar="ID", help="A repeat with the same id acts on no run twice.")
]
Reason = Annotated[str, Option(metavar="TEXT", help="Recorded with the run.", show_default=False)]
LogLevel = Annotated[
    Level,
    Option(
        envvar="DW_LOG_LEVEL",
        case_sensitive=False,
        help="For your code and Driftway. Libraries log from warning up.",
    ),
]


def app_spec(names: list[str]) -> str:
    """Join the APP arguments into the form that `load_app` takes."""
    # Typer splits a variable at its spaces, even those inside a path.
    variable = os.environ.get("DW_APP", "").strip()
    is_one_path = names == variable.split() and os.access(variable, os.F_OK)
    return variable if is_one_path else ",".join(names)
