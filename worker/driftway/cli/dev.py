"""`dw dev`."""

import asyncio
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from typer import Argument

from driftway.cli.db import apply_migrations
from driftway.cli.options import LogLevel, Queues, app_spec
from driftway.model.config.settings import advertise_dev, load_settings
from driftway.model.errors import UsageError
from driftway.process import hash_seed, logs, service, terminal

commands = typer.Typer()

_URL_VARIABLES = ("DW_DATABASE_URL", "DW_REDIS_URL")
_DRAIN_SECONDS = 1


@commands.command("dev")
def dev(
    app: Annotated[
        list[str] | None,
        Argument(
            metavar="APP...",
            envvar="DW_APP",
            help="Modules or packages to serve, such as shop.orders.",
        ),
    ] = None,
    queue: Queues = None,
    log_level: LogLevel = logs.Level.INFO,
) -> None:
    """Run local servers and the console, and a worker if APP is given.

    The data is kept in .driftway between starts. Commands and clients in this folder find the
    servers by themselves. Saving a Python file reloads the worker.
    """
    from driftway.console import Access, Console
    from driftway.devserver import LocalServers
    from driftway.process.reloader import Reloader
    from driftway.process.worker_spec import WorkerOptions, WorkerSpec

    if queue and not app:
        raise UsageError("--queue is for a worker. Name the module to serve: dw dev APP.")
    logs.configure(log_level)
    access = Access()
    if taken := [name for name in _URL_VARIABLES if os.environ.get(name, "").strip()]:
        terminal.note(f"Unset {' and '.join(taken)}, or other commands will not use these servers.")
    with LocalServers(keep=Path.cwd(), on_progress=terminal.note) as servers:
        urls = servers.database_url, servers.redis_url
        # A Client() in the app must reach these servers, whatever the shell's variables say.
        os.environ.update(zip(_URL_VARIABLES, urls, strict=True))
        uvloop.run(apply_migrations(load_settings()))
        hash_seed.prepare("required")
        console = Console(load_settings(), access, or_any_port=True)
        with advertise_dev(*urls), console.in_background():
            options = WorkerOptions(queues=queue or None, drain=_DRAIN_SECONDS)
            service.serve(
                Reloader(WorkerSpec(app_spec(app), options, log_level)) if app else _Idle(),
                "Local servers are ready. Commands in this folder use them. From elsewhere, set:",
                *(f"  export {name}={shlex.quote(os.environ[name])}" for name in _URL_VARIABLES),
                f"The console is at {console.link}",
                "Ctrl-C stops them. Deleting .driftway afterwards deletes their data.",
            )


class _Idle:
    """The service when there is no app: it only waits for Ctrl-C."""

    def __init__(self) -> None:
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        await self._stopped.wait()

    def stop(self) -> None:
        self._stopped.set()
