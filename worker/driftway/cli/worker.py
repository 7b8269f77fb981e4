"""`dw worker` and `dw worker:list`."""

import os
import re
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import UTC
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer
from msgspec.json import encode
from typer import Option
from typer.core import TyperCommand

from driftway.cli import output
from driftway.cli.options import AppNames, AsJson, LogLevel, app_spec
from driftway.model.config.settings import load_settings, read_variable
from driftway.model.errors import UsageError
from driftway.process import hash_seed, logs, service

if TYPE_CHECKING:
    from driftway.process.worker_spec import WorkerSpec
    from driftway.worker.metrics import MetricsSnapshot

commands = typer.Typer()

MAX_PROCESSES: Final = 256

_SLOTS = re.compile(r"(?P<queue>.+)=(?P<slots>[0-9]{1,9})")


class Only(StrEnum):
    WORKFLOWS = "workflows"
    ACTIVITIES = "activities"


class _WithVariables(TyperCommand):
    """Strips quotes and spaces from its environment variables, as is done for settings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter in self.params:
            if isinstance(name := parameter.envvar, str) and name in os.environ:
                os.environ[name] = read_variable(name) or ""
        return super().parse_args(ctx, args)


def _items(values: Iterable[str]) -> list[str]:
    return [item for value in values for item in value.split(",") if item.strip()]


def _queues(values: list[str] | None) -> list[str] | None:
    # Pass on a value with no name in it, so that it is refused instead of meaning every queue.
    return _items(values or ()) or values or None


def _queue_slots(values: list[str] | None) -> dict[str, int]:
    slots: dict[str, int] = {}
    for item in _items([re.sub(r"\s*=\s*", "=", " ".join(values or ())).replace(" ", ",")]):
        if (found := _SLOTS.fullmatch(item)) is None or found["queue"] in slots:
            raise UsageError(
                f"--queue-slots (DW_QUEUE_SLOTS) has {item!r}. Give each queue once, as "
                "NAME=NUMBER, such as images=4."
            )
        slots[found["queue"]] = int(found["slots"])
    return slots


@commands.command("worker", cls=_WithVariables)
def worker(
    app: AppNames,
    queue: Annotated[
        list[str] | None,
        Option(envvar="DW_QUEUES", metavar="NAME", help="Serve only this queue; repeat for more."),
    ] = None,
    only: Annotated[
        Only | None,
        Option(envvar="DW_ONLY", case_sensitive=False, help="Run only one kind of work."),
    ] = None,
    processes: Annotated[
        int,
        Option(
            envvar="DW_PROCESSES",
            min=1,
            max=MAX_PROCESSES,
            metavar="N",
            help="Worker processes; use one for each core.",
        ),
    ] = 1,
    http: Annotated[
        str | None,
        Option(envvar="DW_HTTP", metavar="HOST:PORT", help="Serve /healthz, /readyz and /metrics."),
    ] = None,
    migrate: Annotated[
        bool, Option(envvar="DW_MIGRATE", help="Create or migrate the schema at the start.")
    ] = True,
    memory: Annotated[
        str | None,
        Option(
            envvar="DW_MEMORY",
            metavar="SIZE",
            help="Memory budget of all processes; by default, half the container's limit.",
        ),
    ] = None,
    cache: Annotated[
        int,
        Option(envvar="DW_CACHE", min=0, metavar="N", help="Runs kept in memory between turns."),
    ] = 10_000,
    activity_slots: Annotated[
        int,
        Option(envvar="DW_ACTIVITY_SLOTS", min=1, metavar="N", help="Async activities at once."),
    ] = 1000,
    thread_slots: Annotated[
        int,
        Option(envvar="DW_THREAD_SLOTS", min=1, metavar="N", help="Plain def activities at once."),
    ] = 64,
    process_slots: Annotated[
        int | None,
        Option(
            envvar="DW_PROCESS_SLOTS",
            min=1,
            metavar="N",
            help="Activity processes at once; by default, the number of CPUs.",
        ),
    ] = None,
    queue_slots: Annotated[
        list[str] | None,
        Option(envvar="DW_QUEUE_SLOTS", metavar="NAME=N", help="Give a queue slots of its own."),
    ] = None,
    drain: Annotated[
        float,
        Option(
            envvar="DW_DRAIN", min=0, metavar="SECONDS", help="Time for work to finish at shutdown."
        ),
    ] = 25,
    log_level: LogLevel = logs.Level.INFO,
) -> None:
    """Serve every workflow and activity in some modules or packages.

    SIGTERM or Ctrl-C drains the worker, and a second one exits at once.
    """
    service.exit_on_sigterm()
    # A container's first process must reap orphans. A worker cannot do that itself: it would steal
    # exit statuses from activities that wait for subprocesses.
    supervised = processes > 1 or os.getpid() == 1
    # Before importing the engine, which a restart would repeat. A supervisor needs no restart.
    (hash_seed.prepare if supervised else hash_seed.adopt)(hash_seed.worker_need(migrate))
    # Import the engine before the app, whose folder could shadow a module that it needs.
    from driftway.process.worker_spec import WorkerOptions, WorkerSpec
    from driftway.worker.memory_budget import MemoryBudget

    logs.configure(log_level)
    options = WorkerOptions(
        queues=_queues(queue),
        queue_slots=_queue_slots(queue_slots),
        only=None if only is None else only.value,
        migrate=migrate,
        memory=MemoryBudget.of(memory, processes).total,
        cache=cache,
        activity_slots=activity_slots,
        thread_slots=thread_slots,
        process_slots=process_slots,
        drain=drain,
    )
    _serve(
        WorkerSpec(app_spec(app), options, log_level, http is not None), processes, http, supervised
    )


def _serve(spec: "WorkerSpec", processes: int, http: str | None, supervised: bool) -> None:
    from driftway.process.worker_spec import ReportingWorker

    probes = None

    def on_metrics(process: int, snapshot: "MetricsSnapshot") -> None:
        if probes is not None:
            probes.record(process, snapshot)

    async def report(snapshot: "MetricsSnapshot") -> None:
        on_metrics(0, snapshot)

    with ExitStack() as stack:
        if http is not None:
            from driftway.monitoring.probes import Probes

            probes = Probes(load_settings(), http, processes)
            stack.enter_context(probes.in_background())
        if supervised:
            from driftway.process.supervisor import Supervisor

            service.serve(Supervisor(spec, processes, on_metrics))
        else:
            service.serve(spec.build() if probes is None else ReportingWorker(spec.build(), report))


@commands.command("worker:list")
def list_workers(as_json: AsJson = False) -> None:
    """Show every worker process, what it serves, and how many activities it is running."""
    from driftway.cli.client_runner import with_client

    found = with_client(lambda client: client.admin.workers())
    if as_json:
        output.say_json(encode(found))
        return
    head = ("NAME", "STATE", "MARKER", "SUPPORTS", "QUEUES", "WORKFLOWS", "ACTIVITIES", "RUNNING")
    rows = [
        (
            info.name,
            info.state,
            info.compatibility or "-",
            ",".join(info.supported) or "-",
            ",".join(info.queues),
            *(f"{n:,}" for n in (len(info.workflows), len(info.activities), info.running)),
            f"{info.started_at.astimezone(UTC):%Y-%m-%d %H:%M:%S}",
        )
        for info in found
    ]
    output.say_all(output.table([(*head, "STARTED (UTC)"), *rows]) if rows else ["No workers."])
