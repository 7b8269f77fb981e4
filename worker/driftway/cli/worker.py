"""`dw worker`."""

from typing import Annotated

import typer
from typer import Argument, Option

from driftway.cli import logs, serving
from driftway.cli.options import Queues

commands = typer.Typer()


@commands.command("worker")
def worker(
    app: Annotated[
        str, Argument(metavar="APP", help="A module, such as shop.orders or shop/orders.py.")
    ],
    queue: Queues = None,
    migrate: Annotated[bool, Option(help="Create or migrate the schema at the start.")] = True,
    cache: Annotated[
        int, Option(min=0, metavar="N", help="Runs kept in memory between turns.")
    ] = 10_000,
    activity_slots: Annotated[
        int, Option(min=1, metavar="N", help="Activities that run at once.")
    ] = 1000,
    thread_slots: Annotated[
        int, Option(min=1, metavar="N", help="Threads for plain def activities.")
    ] = 64,
    drain: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long activities may finish at a stop.")
    ] = 25,
    log_level: logs.LogLevel = logs.Level.INFO,
) -> None:
    """Serve every workflow and activity in a module.

    SIGTERM or Ctrl-C drains the worker, and a second one exits at once.
    """
    # Before the app, whose folder could shadow a module that the engine imports.
    from driftway.worker import Worker

    logs.configure(log_level)
    serving.serve(
        Worker(
            serving.load(app),
            queues=queue or None,
            migrate=migrate,
            cache=cache,
            activity_slots=activity_slots,
            thread_slots=thread_slots,
            drain=drain,
        )
    )
