"""Copies of runs in memory: building them from history, and keeping the recent ones."""

import contextlib
import gc
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, ClassVar, TypeVar

import msgspec

from driftway.definition import App
from driftway.model.changes import ChangePoint
from driftway.model.envelopes import PayloadEnvelope, SealedError
from driftway.model.errors import DefinitionError
from driftway.model.events import Turn, decode_events
from driftway.model.interceptors import ClosedRun
from driftway.model.limits import MIB
from driftway.model.status import Status
from driftway.replay import Blocked, Deployment, Execution
from driftway.store.database import Database
from driftway.store.writes import workers
from driftway.store.writes.turns import LoadedRun
from driftway.worker.workflows.watchdog import WATCHDOG, Overrun

T = TypeVar("T")

_GARBAGE_BYTES = 64 * MIB


class CachedRun:
    """A run as of the turn `seq`. Use it inside `with WATCHDOG`."""

    __slots__ = ("events", "execution", "row", "seals", "seq", "size")
    _garbage: ClassVar[int] = 0

    def __init__(self, execution: Execution, row: LoadedRun, seals: PayloadEnvelope) -> None:
        self.seals = seals
        self.execution = execution
        self.row = row
        """As it was last loaded or committed."""
        self.seq = row.base_seq
        self.events = 0
        self.size = 0
        """The characters of its history, as a measure of its memory."""

    def catch_up(self, row: LoadedRun) -> bool:
        """Replay the page of history that came with the row. False if there is more."""
        if row.turns:
            if self.seals.codec is not None:  # Now, or the codec would count as workflow code.
                try:
                    row.turns = list(map(self.seals.open, row.turns))
                except SealedError as error:
                    raise self.blocked(error) from None
            self.call(self.execution.replay_all, self._turns(row))
        row.times = row.turns = None
        self.row = row
        return self.seq >= row.seq

    def _turns(self, row: LoadedRun) -> Iterator[Turn]:
        for at, text in zip(row.times or (), row.turns or (), strict=True):
            WATCHDOG.watch(self.execution)  # Each turn has the whole limit.
            events = self.decode(decode_events, text)
            self.grow(len(events), text)
            yield Turn(at, events)

    def grow(self, events: int, text: str) -> None:
        """Count one more turn of history."""
        self.seq += 1
        self.events += events
        self.size += len(text)

    def call(self, code: Callable[..., T], *args: Any, **keywords: Any) -> T:
        """Call into workflow code, for no longer than a turn may take."""
        WATCHDOG.watch(self.execution)
        try:
            return code(*args, **keywords)
        except Overrun as error:
            raise self.blocked(error) from None
        finally:
            WATCHDOG.watch(None)

    def decode(self, decoder: Callable[[str], T], text: str) -> T:
        try:
            return self.seals.read(decoder, text)
        except SealedError as error:
            raise self.blocked(error) from None
        except msgspec.DecodeError as error:
            cause = f"This release cannot read the run's events ({error}). Upgrade the worker."
            raise self.blocked(DefinitionError(cause)) from None

    def blocked(self, error: BaseException) -> Blocked:
        self.execution.fail(error)
        assert self.execution.block is not None
        return Blocked(self.execution.block)

    def closed_as(self, status: Status) -> ClosedRun:
        execution, started = self.execution, self.execution.started
        return ClosedRun(
            type=started.workflow_type,
            workflow_id=started.workflow_id,
            run_id=started.run_id,
            parent_id=started.parent_id,
            status=status,
            started_at=datetime.fromtimestamp(execution.started_at, UTC),
            closed_at=datetime.fromtimestamp(execution.now, UTC),
            headers=started.headers or {},
        )

    def discard(self) -> None:
        if self.execution.closed:
            self.execution.discard()
            return
        with WATCHDOG, contextlib.suppress(Blocked):
            self.call(self.execution.discard)
        # Tasks and what they await point at each other. The collector counts objects, not bytes,
        # so it would leave any number of large payloads lying.
        CachedRun._garbage += self.size
        if CachedRun._garbage > _GARBAGE_BYTES:
            CachedRun._garbage = 0
            gc.collect()


class Definitions:
    """The loaded code, and what the version rule must know of the code that began each run."""

    def __init__(self, app: App, database: Database, compatibility: str | None) -> None:
        self._workflows = app.workflows
        self._database = database
        self._stored: dict[str, dict[str, ChangePoint]] = {
            definition.fingerprint: dict(definition.change_points)
            for definition in app.workflows.values()
        }
        self._deployment = Deployment(compatibility, self._stored)

    async def prepare(self, rows: Iterable[LoadedRun]) -> None:
        for row in rows:
            if (fingerprint := row.fingerprint) and fingerprint not in self._stored:
                points = await workers.change_points(self._database, row.type, fingerprint)
                self._stored[fingerprint] = points

    def copy_for(self, row: LoadedRun, known: CachedRun | None) -> CachedRun:
        """The copy that the row's page of history continues."""
        if known is not None:
            if known.row.generation == row.generation:
                return known
            known.discard()
        return CachedRun(
            Execution(self._workflows[row.type], self._deployment), row, self._database.seals
        )


class RunCache:
    """Copies that are at rest, the least recently used first."""

    def __init__(self, count: int, size: int) -> None:
        self._most = count
        self._room = size
        self._copies: OrderedDict[str, CachedRun] = OrderedDict()

    def __contains__(self, run: str) -> bool:
        return run in self._copies

    def take(self, run: str) -> CachedRun | None:
        copy = self._copies.pop(run, None)
        if copy is not None:
            self._room += copy.size
        return copy

    def keep(self, copy: CachedRun) -> None:
        copies = self._copies
        if (other := self.take(copy.row.id)) is not None:
            other.discard()
        copies[copy.row.id] = copy
        self._room -= copy.size
        # A run that is too large by itself stays, or each of its turns would replay all the others.
        while len(copies) > self._most or (self._room < 0 and len(copies) > 1):
            self._evict()

    def clear(self) -> None:
        while self._copies:
            self._evict()

    def _evict(self) -> None:
        _, oldest = self._copies.popitem(last=False)
        self._room += oldest.size
        oldest.discard()
