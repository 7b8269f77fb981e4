"""Runs in memory: an execution rebuilt from history, and a cache of the recently used ones."""

import contextlib
import gc
import itertools
import math
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from time import monotonic
from typing import Any, ClassVar, TypeVar

import msgspec

from driftway.model.blob_references import BlobError
from driftway.model.envelopes import NO_CODEC, SealedError, blobs_of, has_blobs
from driftway.model.errors import DefinitionError
from driftway.model.events import Turn, decode_events
from driftway.model.interceptors import ClosedRun
from driftway.model.limits import MIB
from driftway.model.status import Status
from driftway.replay import Blocked, Execution
from driftway.store.writes.turns import Commit, LoadedRun, LoadRequest
from driftway.worker.memory_limit import resident_bytes
from driftway.worker.workflows.footprint import Footprint, FootprintMeter
from driftway.worker.workflows.large_values import GROWING_BYTES, LargeValues, first_that_fit
from driftway.worker.workflows.watchdog import WATCHDOG, Overrun

T = TypeVar("T")

MAX_GARBAGE_BYTES = 64 * MIB
"""A full garbage collection runs each time runs with this much data have been discarded."""

COSTLY_EVENTS = 1000
COSTLY_BYTES = 4 * MIB
"""With this much history, a replay costs far more than the round trips that avoid one."""
_SHARED_TURNS = 1000
"""For this many turns after one that it replayed, a worker expects others to take turns too."""
_MAX_CHUNK_TURNS = 64

_RUN_BYTES = 8192
"""Roughly what a run with no data takes."""
_CHECK_SECONDS = 0.05
_MEASURED_AT_ONCE = 4
_OBJECTS_PER_TURN = 200
"""A run of many objects is measured only once in so many turns, to bound the cost for each turn."""


class CachedRun:
    """A run's execution, replayed up to the turn `seq`. Use it inside `with WATCHDOG`."""

    __slots__ = (
        "_first_turn_size",
        "_shared_until",
        "_stale_at_seq",
        "_stale_at_size",
        "_turn_ids",
        "events",
        "execution",
        "large",
        "outdated",
        "row",
        "seq",
        "size",
        "weight",
    )
    _garbage: ClassVar[int] = 0

    def __init__(self, execution: Execution, row: LoadedRun) -> None:
        self.execution = execution
        self.row = row
        """The run's row, as it was last loaded or committed."""
        self.seq = row.base_seq
        self._turn_ids = array("q")
        self.outdated = False
        """A load has shown that history has later turns."""
        self._shared_until = 0
        self.large: LargeValues | None = None
        self.events = 0
        self._first_turn_size = self.size = 0
        """The length of its history's text, including the payloads that are in blobs."""
        self.weight = _RUN_BYTES
        """An estimate of its memory: the last measurement, plus the history since then."""
        self._stale_at_seq = self._stale_at_size = 0

    @property
    def measurement_is_stale(self) -> bool:
        return self.seq > self._stale_at_seq or self.size > self._stale_at_size

    def measured(self, footprint: Footprint) -> None:
        self.weight = footprint.bytes + (0 if self.large is None else self.large.recent.size)
        self._stale_at_seq = self.seq + footprint.objects // _OBJECTS_PER_TURN
        self._stale_at_size = self.size + min(self.size // 4, footprint.bytes)

    @property
    def costly(self) -> bool:
        """Whether replaying it again would be slow."""
        return self.costly_with(0, 0)

    def costly_with(self, events: int, size: int) -> bool:
        """Whether it will be `costly` after a turn with this many events and bytes."""
        return self.events + events >= COSTLY_EVENTS or self.size + size >= COSTLY_BYTES

    @property
    def bytes_since_start(self) -> int:
        """The size of its history and of the blobs in its inbox, after the first turn.

        That turn does not count, or a large argument would make a run continue as new for ever.
        """
        size = self.size - self._first_turn_size
        if self.large is not None and self.size:
            size += sum(sum(blobs_of(body or "").values()) for body in self.row.inbox or ())
        return size

    @property
    def needs_load(self) -> bool:
        """Whether to load before a turn. A turn that loses a race spoils the execution."""
        return self.outdated or (self.seq < self._shared_until and self.costly)

    def request(self, *, forced: bool, entries: int | None) -> LoadRequest:
        """Return the request for what has happened to the run since the turn `seq`."""
        known_turn = self._turn_ids[-1] if self._turn_ids else None
        return LoadRequest(self.row.id, self.seq, forced, entries, known_turn)

    def has_turn(self, seq: int, turn_id: int) -> bool:
        """Whether this very turn is part of the history that the execution has been through."""
        position = seq - self.row.base_seq - 1
        return 0 <= position < len(self._turn_ids) and self._turn_ids[position] == turn_id

    def catch_up(self, row: LoadedRun, until: float = math.inf) -> bool:
        """Replay the page of history that came with the row. Return False if there is more.

        At the monotonic time `until`, this stops and leaves the rest of the page in `row.turns`.
        It also stops before a turn whose blobs are not loaded.
        """
        self.row, self.outdated, count = row, False, 1
        # In chunks, because the real clock cannot be read during a replay.
        while row.turns and monotonic() < until:
            assert row.times is not None and row.turn_ids is not None
            if not (count := self._readable(row.turns[:count])):
                break
            chunk = zip(row.times[:count], row.turns[:count], row.turn_ids[:count], strict=True)
            del row.times[:count], row.turns[:count], row.turn_ids[:count]
            self._shared_until = row.seq + _SHARED_TURNS
            self.call(self.execution.replay_all, self._turns(chunk))
            count = min(count * 4, _MAX_CHUNK_TURNS)
        return self.seq >= row.seq

    def large_values(self) -> LargeValues:
        if self.large is None:
            self.large = LargeValues()
        return self.large

    def _readable(self, texts: list[str]) -> int:
        """Return how many of the first texts can be decoded with the blobs that are loaded."""
        for count, text in enumerate(texts):
            if text[0] == "{" and not self.large_values().has(text):
                return count
        return len(texts)

    def blobs_to_replay(self, max_bytes: int) -> dict[str, int]:
        """Return the sizes of the blobs to load, if the replay cannot go on without them."""
        turns = self.row.turns
        if not turns or self._readable(turns[:1]):
            return {}
        return first_that_fit(turns, max_bytes)[1]

    def blobs_of_inputs(self, max_bytes: int) -> dict[str, int]:
        """Return the sizes of the blobs that the next turn lacks. Cut its inbox to what fits."""
        row = self.row
        if not (row.inbox or has_blobs(row.start or "")):
            return {}
        count, sizes = first_that_fit([row.start, *(row.inbox or ())], max_bytes)
        if not sizes:
            return sizes
        row.inbox = row.inbox and row.inbox[: count - 1]
        large = self.large_values()
        return {} if large.error or large.loaded.keys() >= sizes.keys() else sizes

    def _turns(self, chunk: Iterable[tuple[float, str, int]]) -> Iterator[Turn]:
        for at, text, turn_id in chunk:
            WATCHDOG.watch(self.execution)  # The time limit applies to each turn separately.
            events = self.decode(decode_events, text)
            if self._count_turn(len(events), text, turn_id) >= GROWING_BYTES:
                self.large_values().to_store(events)
            yield Turn(at, events)

    def apply(self, commit: Commit, event_count: int) -> None:
        """Bring the row up to date with a commit that has succeeded."""
        row = self.row
        row.read, row.inbox, row.entry_ids, row.start = commit.read_to, None, None, None
        if commit.events is not None:
            self._count_turn(event_count, commit.events, commit.turn_id)
            row.seq, row.last_turn = self.seq, commit.turn_id

    def _count_turn(self, events: int, text: str, turn_id: int) -> int:
        size = len(text) + sum(blobs_of(text).values()) if text[0] == "{" else len(text)
        self.seq += 1
        self._turn_ids.append(turn_id)
        self.events += events
        self._first_turn_size = self._first_turn_size or size
        self.size += size
        self.weight += size
        return size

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
        """Parse text from the row, or raise `Blocked` with the reason why that is impossible."""
        try:
            # The load has opened every envelope that it could.
            return NO_CODEC.read(decoder, text, {} if self.large is None else self.large.loaded)
        except BlobError as error:
            raise self.blocked(self.large_values().error or error) from None
        except SealedError as error:
            raise self.blocked(self.row.codec_error or error) from None
        except msgspec.DecodeError as error:
            cause = f"This release cannot read the run's events ({error}). Upgrade the worker."
            raise self.blocked(DefinitionError(cause)) from None

    def blocked(self, error: BaseException) -> Blocked:
        """Halt the execution with this error, and return the exception to raise."""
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
        """Unwind the workflow's coroutines, and free their memory."""
        if self.execution.closed:
            self.execution.discard()
            return
        with WATCHDOG, contextlib.suppress(Blocked):
            self.call(self.execution.discard)
        # Tasks and their futures form reference cycles. The garbage collector is triggered by
        # object counts, not bytes, so it could leave any number of large payloads uncollected.
        CachedRun._garbage += max(self.size, self.weight - 2 * _RUN_BYTES)
        if CachedRun._garbage > MAX_GARBAGE_BYTES:
            CachedRun._garbage = 0
            gc.collect()


class RunCache:
    """A least-recently-used cache of idle runs, limited by count and by the memory that they take.

    A run is charged for its history's length until its live objects are measured. Measuring takes
    time, so it starts only when those charges are over the limit, or when the process has grown by
    more than the limit. Until then the cache cannot be over it.
    """

    def __init__(self, max_runs: int, max_bytes: int) -> None:
        self._max_runs = max_runs
        self._max_bytes = self._free_bytes = max_bytes
        self._runs: OrderedDict[str, CachedRun] = OrderedDict()
        self._unmeasured: OrderedDict[str, float] = OrderedDict()
        """The runs that are due to be measured, and when each entered the cache."""
        self._meter = FootprintMeter()
        self._resident_at_start = resident_bytes() or 0
        self._process_has_grown = False
        self._next_check = 0.0

    def __contains__(self, run: str) -> bool:
        return run in self._runs

    def take(self, run: str) -> CachedRun | None:
        cached = self._runs.pop(run, None)
        if cached is not None:
            self._free_bytes += cached.weight
            self._unmeasured.pop(run, None)
        return cached

    def keep(self, cached: CachedRun) -> None:
        runs, id, now = self._runs, cached.row.id, monotonic()
        if id in runs and (other := self.take(id)) is not None:
            other.discard()
        runs[id] = cached
        if cached.large is not None:
            cached.large.unload()
        self._free_bytes -= cached.weight
        if cached.measurement_is_stale:
            self._unmeasured[id] = now
            if self._free_bytes < 0 and cached.size > _RUN_BYTES:
                self._measure(id)  # It may have dropped most of the values in its history.
        if now >= self._next_check:
            self._next_check, resident = now + _CHECK_SECONDS, resident_bytes()
            self._process_has_grown = (
                resident is None or resident - self._resident_at_start > self._max_bytes
            )
        if self._process_has_grown:
            # A few at a time, so that no call is slow. Most short runs leave before they are due.
            for run, since in list(itertools.islice(self._unmeasured.items(), _MEASURED_AT_ONCE)):
                if now - since > _CHECK_SECONDS:
                    self._measure(run)
        # Keep one oversized run, or else each of its turns would replay its whole history.
        while len(runs) > self._max_runs or (self._free_bytes < 0 and len(runs) > 1):
            self._evict()

    def clear(self) -> None:
        while self._runs:
            self._evict()

    def _measure(self, run: str) -> None:
        del self._unmeasured[run]
        cached = self._runs[run]
        self._free_bytes += cached.weight
        cached.measured(self._meter.measure(cached.execution, self._max_bytes))
        self._free_bytes -= cached.weight

    def _evict(self) -> None:
        oldest = self.take(next(iter(self._runs)))
        assert oldest is not None
        oldest.discard()
