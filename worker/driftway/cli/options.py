"""Parameters that many commands share."""

from typing import Annotated

from typer import Argument, Option

AsJson = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Queues = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Serve only this queue; repeat for more."),
]
AppName = Annotated[
    str,
    Argument(
        metavar="APP", envvar="DW_APP", help="A module, such as shop.orders or shop/orders.py."
    ),
]
Strict = Annotated[
    bool, Option("--strict", help="Also fail a run whose arguments or timers would change.")
]
