"""The demo's steps. Each claim is checked against the stored history before it is printed."""

import difflib
import shlex
import signal
from collections.abc import Sequence
from typing import Final

from anyio import to_thread
from rich.console import Console

from driftway.cli import output
from driftway.cli.demo.cluster import (
    BREAKS_LATER,
    BUILD_A,
    BUILD_B,
    UNGUARDED,
    Build,
    DemoCluster,
    DemoError,
)
from driftway.client import Client, Description
from driftway.client.views import TimelineEntry
from driftway.devserver.keeper import ManagedProcess
from driftway.process import terminal

CHANGE: Final = "validate-submission-v1"

# An expected history: each event's type, and how its summary begins.
ExpectedEvents = Sequence[tuple[str, str]]

STARTED: Final = [("WorkflowStarted", "ApprovePublication")]
VALIDATING: Final = [
    ("VersionMarkerRecorded", f"{CHANGE} = 1"),
    ("ActivityScheduled", "validate_submission"),
]
VALIDATED: Final = [*VALIDATING, ("ActivityCompleted", "validate_submission")]
REFUSED: Final = [
    *VALIDATING,
    ("ActivityFailed", "validate_submission failed on attempt 1"),
    ("WorkflowFailed", ""),
]
WAITING: Final = [
    ("ActivityScheduled", "reserve_slot"),
    ("ActivityCompleted", "reserve_slot"),
    ("TimerStarted", ""),
]
PUBLISHED: Final = [
    ("SignalReceived", "decide"),
    ("TimerCancelled", ""),
    ("ActivityScheduled", "publish"),
    ("ActivityCompleted", "publish"),
    ("WorkflowCompleted", '"published'),
]
RELEASED: Final = [
    ("CancelRequested", "Withdrawn"),
    ("TimerCancelled", ""),
    ("ActivityScheduled", "undo: release_slot"),
    ("ActivityCompleted", "release_slot"),
    ("WorkflowCancelled", ""),
]

_STYLES = {"VersionMarkerRecorded": "bold magenta", "ActivityFailed": "red"}


def _event_lines(timeline: Sequence[TimelineEntry]) -> list[str]:
    return [f"{entry.type:22} {entry.summary}".rstrip() for entry in timeline]


def verify(run: Description, status: str, build: Build, expected: ExpectedEvents) -> None:
    """Raise unless the run has exactly this status, build and history."""
    events = [(entry.type, entry.summary) for entry in run.timeline]
    fits = len(events) == len(expected) and all(
        type == wanted and summary.startswith(start)
        for (type, summary), (wanted, start) in zip(events, expected, strict=True)
    )
    if not fits or (run.status, run.compatibility) != (status, build.marker):
        terminal.note(f"The history of {run.id}:", *_event_lines(run.timeline))
        raise DemoError(
            f"{run.id} is {run.status} on {run.compatibility}"
            f"{f', by {run.block}' if run.block else ''}. It should be {status} on {build.marker}, "
            f"after {', '.join(' '.join(event).strip() for event in expected)}."
        )


def _change_to_handle(edited: Build) -> list[str]:
    old, new = (
        build.text().partition("async def handle")[2].splitlines()[1:]
        for build in (BUILD_A, edited)
    )
    return list(difflib.unified_diff(old, new, n=3, lineterm=""))[3:]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        terminal.exit_after_write_error(self.file, BrokenPipeError())


class Scenario:
    def __init__(self, cluster: DemoCluster, client: Client) -> None:
        self._cluster = cluster
        self._client = client
        self._console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

    def _heading(self, text: str) -> None:
        self._console.print(f"\n{text}", style="bold")

    def _say(self, text: str, style: str | None = None) -> None:
        self._console.print(f"   {text}", style=style)

    def _show(self, run: Description, claim: str, *, skip: int = 0) -> None:
        self._say(f"{run.id} {claim}. Its history{' goes on' if skip else ''}:")
        entries = run.timeline[skip:]
        for entry, line in zip(entries, _event_lines(entries), strict=True):
            self._say(f"  {line}", _STYLES.get(entry.type, "cyan"))

    def _show_change(self, build: Build) -> None:
        for line in _change_to_handle(build):
            text = "   ..." if line.startswith("@") else line[0] + line[7:]
            self._say(text, "green" if line.startswith("+") else "dim")

    async def _run_command(
        self, build: Build, command: str, status: int, *expected_text: str
    ) -> None:
        self._say(f"$ dw {command} approval", "bold")
        # In a thread, so that the client's connections stay served however long it takes.
        lines = await to_thread.run_sync(self._cluster.dw, build, command, status, *expected_text)
        for line in filter(None, lines):
            self._say(f"  {line}", "red" if status else "cyan")

    async def _submit(self, id: str, title: str) -> None:
        await self._client.start("ApprovePublication", {"id": id, "title": title}, id=id)

    async def _approve(self, id: str) -> None:
        await self._client.run(id).signal("decide", {"approved": True})

    async def _read(
        self, id: str, status: str, build: Build, *parts: ExpectedEvents
    ) -> Description:
        """Wait until the run's history is as long as these parts, check it, and return the run."""
        run, expected = self._client.run(id), [event for part in parts for event in part]

        async def arrived() -> bool:
            found = await run.describe()
            return found.status != "running" or len(found.timeline) >= len(expected)

        await self._cluster.until(arrived, f"{id} to reach {expected[-1][0]}")
        found = await run.describe()
        verify(found, status, build, expected)
        return found

    async def _await_only_worker(self, worker: ManagedProcess) -> None:
        """Wait for the killed worker's lease to expire. Until then `dw patches` counts it."""

        async def alone() -> bool:
            return all(
                one.state != "live" or one.name.endswith(f":{worker.pid}")
                for one in await self._client.admin.workers()
            )

        await self._cluster.until(alone, "the killed worker's lease to expire")

    async def run(self) -> None:
        cluster, waited = self._cluster, len(STARTED) + len(WAITING)

        self._heading("1. Requests wait under build A")
        worker = await cluster.start_worker(BUILD_A)
        self._say(f"Worker process {worker.pid} serves ApprovePublication as build-a.")
        old = {"pub-1": "Tide tables", "pub-2": "Star charts", "pub-3": "Knots"}
        for id, title in old.items():
            await self._submit(id, title)
        waiting = [await self._read(id, "running", BUILD_A, STARTED, WAITING) for id in old]
        self._say(f"{', '.join(old)} have each reserved a slot.")
        self._show(waiting[0], "waits up to 7 days for a decision")

        self._heading("2. The worker is killed, and nothing is lost")
        cluster.end_worker(worker, signal.SIGKILL)
        await self._approve("pub-1")
        run = await self._read("pub-1", "running", BUILD_A, STARTED, WAITING)
        if [message.name for message in run.unread_messages] != ["decide"]:
            raise DemoError(f"pub-1 should have an unread decision: {run.unread_messages}.")
        self._say(f"SIGKILL ended process {worker.pid}. pub-1 is approved while no worker runs.")
        worker = await cluster.start_worker(BUILD_A)
        self._say(f"Worker process {worker.pid} starts, replays history and finds the decision.")
        run = await self._read("pub-1", "completed", BUILD_A, STARTED, WAITING, PUBLISHED)
        self._show(run, "is published, with no second reservation", skip=waited)

        self._heading("3. Validation is added with no guard, and the check stops it")
        self._show_change(UNGUARDED)
        await self._run_command(UNGUARDED, "check", 1, "divergence", "pub-2", "pub-3")

        self._heading("4. A guarded build has a bug that replay passes, and looking ahead finds it")
        self._show_change(BREAKS_LATER)
        await self._run_command(BREAKS_LATER, "check --no-look-ahead", 0, "replayed 2 runs")
        await self._run_command(
            BREAKS_LATER, "check", 1, "blocks ahead", "'label'", "signal decide"
        )
        await self._await_only_worker(worker)

        self._heading("5. Build B is right, and ships while pub-2 and pub-3 still wait")
        self._show_change(BUILD_B)
        await self._run_command(BUILD_B, "check", 0, "replayed 2 runs")
        successor = await cluster.start_worker(BUILD_B)
        cluster.end_worker(worker, signal.SIGTERM)
        self._say(f"Worker process {successor.pid} runs build-b, and serves build-a's runs too.")
        self._say(f"Process {worker.pid} has drained, so build A's code no longer runs anywhere.")

        self._heading("6. Old requests finish on the old branch")
        await self._approve("pub-2")
        run = await self._read("pub-2", "completed", BUILD_A, STARTED, WAITING, PUBLISHED)
        self._show(run, "is approved and published, with no marker and no validation")

        self._heading("7. New requests are validated")
        await self._submit("pub-4", "Lighthouses")
        await self._submit("pub-5", "")
        await self._read("pub-4", "running", BUILD_B, STARTED, VALIDATED, WAITING)
        await self._approve("pub-4")
        run = await self._read(
            "pub-4", "completed", BUILD_B, STARTED, VALIDATED, WAITING, PUBLISHED
        )
        self._show(run, "records its version, is validated, and is published")
        run = await self._read("pub-5", "failed", BUILD_B, STARTED, REFUSED)
        self._show(run, "has no title, and fails at once with no slot to release")

        self._heading("8. The patch must stay while pub-3 is on the old branch")
        await self._run_command(BUILD_B, "patches", 0, "Keep patched", "pub-3")

        self._heading("9. pub-3 is cancelled, and its slot is released")
        await self._client.run("pub-3").cancel("Withdrawn")
        run = await self._read("pub-3", "cancelled", BUILD_A, STARTED, WAITING, RELEASED)
        self._show(run, "began under build A, and is undone by build B", skip=waited)

        self._heading("10. Now the old branch can go")
        await self._run_command(BUILD_B, "patches", 0, "with deprecate_patch")

        await self._print_summary()

    async def _print_summary(self) -> None:
        self._heading("Five requests, two builds, one crash")
        rows = [
            (
                run.id,
                run.status,
                run.compatibility or "",
                str(run.versions.get(CHANGE, "no marker")),
            )
            for run in sorted(await self._client.list(), key=lambda run: run.id)
        ]
        for line in output.table([("ID", "STATUS", "COMPATIBILITY", CHANGE), *rows]):
            self._say(line)
        self._heading("To try it yourself")
        self._say(f"cp {shlex.quote(str(BUILD_B.source))} approval.py")
        self._say("dw dev approval")


async def run_scenario(cluster: DemoCluster) -> None:
    async with cluster.client() as client:
        await Scenario(cluster, client).run()
