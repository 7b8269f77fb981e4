"""Compare two builds: the old one generates futures in its own process, and this one replays them.

Replay is the comparison, so an alias, an upcast or a guard counts exactly as it will in production.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.definition import App, Definition
from driftway.model import events as e
from driftway.model.errors import NondeterminismError, PayloadError, UsageError
from driftway.model.exports import Export
from driftway.model.payloads.serializer import brief
from driftway.model.status import Block
from driftway.release.findings import Kind, Problem
from driftway.release.lookahead.inputs import Doubt
from driftway.release.replay import blocked_problem
from driftway.release.statements import location_of
from driftway.replay import Blocked, Deployment, Difference, Execution
from driftway.worker.workflows.watchdog import WATCHDOG

_SHOWN_CHARACTERS = 200
_CURE = (
    "To leave open runs as they are, guard the change with patched(). "
    "If they should change, accept this finding."
)


class Request(Struct, frozen=True):
    """What the old build's process reads."""

    marker: str | None
    groups: dict[str, list[list[Export]]]
    """For each workflow, the runs of each search."""
    sources: list[Export]
    """The runs to take real values from."""


class Future(Struct, frozen=True):
    """The turns that the old build would add to a run."""

    group: int
    run: int
    turns: list[e.Turn]
    path: list[str]
    doubt: Doubt


class Futures(Struct, frozen=True):
    """What the old build does with the runs of one workflow."""

    futures: list[Future]
    crashes: list[tuple[Block, list[str]]]

    def has_crash(self, block: Block, path: list[str]) -> bool:
        """Whether the old build has this crash. An edit may have moved it or renamed a variable."""
        return any(
            old.error == block.error and (old.message == block.message or old_path == path)
            for old, old_path in self.crashes
        )


class OldBuild(Struct, frozen=True):
    """A build in a folder or a git commit. It is imported only in a process of its own."""

    source: str
    modules: list[str]

    @staticmethod
    def of(source: str | os.PathLike[str], app: App) -> "OldBuild":
        """The old build has the modules of `app`, at the same paths below the current folder."""
        here, modules = Path.cwd(), []
        for home in app.homes:
            file = Path(home.get("__file__") or "/").resolve()
            if file.is_relative_to(here) and "site-packages" not in file.parts:
                modules.append(home["__name__"])
        if not modules:
            raise UsageError(
                f"To compare two builds, run the check from the app's folder. It is not in {here}."
            )
        return OldBuild(os.fspath(source).strip(), list(dict.fromkeys(modules)))

    def explore(self, request: Request) -> dict[str, Futures]:
        here = Path.cwd()
        with self._folder() as folder:
            # An installed copy of the new build must not be imported in place of the old one.
            roots = (Path(entry).resolve() for entry in sys.path)
            paths = [folder / root.relative_to(here) for root in roots if root.is_relative_to(here)]
            search = [*(path for path in paths if "site-packages" not in path.parts), folder]
            done = subprocess.run(
                [
                    sys.executable,
                    "-BPm",
                    f"{__package__}.old_build",
                    os.pathsep.join(map(str, search)),
                    *self.modules,
                ],
                input=msgspec.json.encode(request),
                capture_output=True,
                cwd=folder,
                check=False,
            )
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise UsageError(f"The build in {self.source} cannot be compared. {reason}")
        return msgspec.json.decode(done.stdout.rpartition(b"\n")[2], type=dict[str, Futures])

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        if self.source and (folder := Path(self.source).expanduser()).is_dir():
            yield folder.resolve()
            return
        # In a subfolder of the repository, git archives only that subfolder.
        command = ["git", "archive", "--format=tar", "--end-of-options", self.source]
        try:
            archive = subprocess.run(command, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            raise UsageError(
                f"{self.source!r} is neither a folder nor a git commit that has {Path.cwd()}. "
                "Name the build that is deployed now. In a shallow clone, fetch it first."
            ) from None
        with tempfile.TemporaryDirectory(prefix="driftway-old-build-") as name:
            subprocess.run(["tar", "-x", "-C", name], input=archive, check=True)
            yield Path(name).resolve()


def differences(
    definition: Definition, groups: Sequence[Sequence[Export]], old: Futures
) -> Iterator[tuple[Future, Problem]]:
    """Yield each way in which this build differs in the last turn of a future."""
    first: dict[tuple[str, str], Problem] = {}
    for future in sorted(old.futures, key=lambda future: (future.doubt, len(future.path))):
        run = groups[future.group][future.run]
        for problem in _compare(definition, replace(run, turns=run.turns + future.turns), future):
            yield future, first.setdefault((problem.kind, problem.location), problem)


def _compare(definition: Definition, run: Export, future: Future) -> list[Problem]:
    changes: list[Difference] = []
    results: list[e.Ending | e.Reply] = []
    kind: Kind = "different future" if future.doubt < Doubt.UNTYPED else "future may differ"
    execution, in_last_turn = Execution(definition, Deployment(), changes.append), False
    with WATCHDOG:
        try:
            execution.replay_all(WATCHDOG.each(run.turns[:-1], execution))
            changes.clear()  # A shorter future has shown these.
            in_last_turn = True
            WATCHDOG.watch(execution)
            execution.replay(run.turns[-1], results.append)
        except Blocked as blocked:
            if not in_last_turn:
                return []
            error = execution.error
            problem = blocked_problem(run, blocked.block, error, definition)
            if isinstance(error, PayloadError) and future.doubt >= Doubt.MADE_UP:
                kind = "future may differ"  # A narrower type may still fit every real value.
            if isinstance(error, NondeterminismError) and error.sides is not None:
                return [replace(problem, kind=kind, cause="The old build takes other steps here.")]
            return [replace(problem, kind=kind, cause=f"Only this build blocks. {problem.cause}")]
        finally:
            execution.discard()
            WATCHDOG.watch(None)
    problems = [_changed_step(run, change, kind) for change in changes]
    return problems + [p for new in results for p in _changed_result(definition, run, new, kind)]


def _changed_step(run: Export, change: Difference, kind: Kind) -> Problem:
    cause = f"{change.name} will be called with other arguments than in the old build."
    if change.kind == "timer":
        kind, cause = "future may differ", "A timer will have another length than in the old build."
    return Problem(kind, run.type, change.location, cause, _CURE, change.history, change.code)


def _changed_result(
    definition: Definition, run: Export, new: e.Ending | e.Reply, kind: Kind
) -> Iterator[Problem]:
    interface, events = definition.interface, run.turns[-1].events
    signature, fn, what = interface.signature, interface.body, "The run will end"
    old: e.Event | None = events[-1]
    if isinstance(new, e.Reply):
        received = (m for t in run.turns for m in t.events if isinstance(m, e.UpdateReceived))
        name = next(message.name for message in received if message.id == new.id)
        handler = interface.handlers["update", name]
        signature, fn, what = handler.signature, handler.fn, f"The update {name} will reply"
        old = next((r for r in events if isinstance(r, e.Reply) and r.id == new.id), None)

    def summary(event: object) -> tuple[str, object]:
        match event:
            case e.WorkflowCompleted(result=data) | e.UpdateCompleted(result=data):
                result = signature.result
                return _summary(data, lambda: result.encode(result.decode(data)))
            case e.WorkflowContinuedAsNew(args=args):
                return _summary(args, lambda: signature.encode(signature.decode(args)))
            case e.WorkflowFailed(failure=failure) | e.UpdateFailed(failure=failure):
                return f"fails with {failure.type}", (failure.type,)
        return "no result", ()

    (before, old_value), (after, new_value) = summary(old), summary(new)
    if old_value != new_value:
        cause = f"{what} with another result than in the old build."
        yield Problem(kind, run.type, location_of(fn), cause, _CURE, before, after)


def _summary(data: Raw, in_new_types: Callable[[], bytes | Raw]) -> tuple[str, object]:
    """Return a payload's text, and its value. A new field with a default changes no value."""
    with suppress(PayloadError):
        return brief(data, _SHOWN_CHARACTERS), msgspec.json.decode(in_new_types())
    return brief(data, _SHOWN_CHARACTERS), msgspec.json.decode(data)
