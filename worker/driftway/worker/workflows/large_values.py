"""One run's large payloads: those loaded for its next turns, and which new ones become blobs."""

from collections.abc import Iterable, Sequence

from msgspec import Raw

from driftway.model.blob_references import Value, payloads_in
from driftway.model.blobs.recent import RecentValues
from driftway.model.envelopes import blobs_of
from driftway.model.events import (
    ActivityCompleted,
    ActivityScheduled,
    Event,
    UpdateCompleted,
    WorkflowCompleted,
    WorkflowStarted,
)
from driftway.model.limits import BLOB_BYTES, INLINE_BYTES
from driftway.store.blobs import loading
from driftway.store.database import Database

GROWING_BYTES = 4096
"""A payload of this size becomes a blob if it keeps growing, as a transcript does."""
_GROWTHS = 4


class LargeValues:
    """Belongs to a `CachedRun`, from when that run first meets a payload of some size."""

    __slots__ = ("_growth", "error", "loaded", "recent")

    def __init__(self) -> None:
        self.loaded: dict[str, Value] = {}
        """The values that the next turns need, by blob id."""
        self.error: Exception | None = None
        """Why the values of the next turn could not be loaded. It blocks the run."""
        self.recent = RecentValues()
        self._growth: dict[tuple[type, str], tuple[int, int]] = {}
        """By kind of event and name: the size of its last payload, and how often that has grown."""

    def has(self, text: str) -> bool:
        """Whether the text can be decoded with no I/O, or else is known to be unreadable."""
        return self.error is not None or self.loaded.keys() >= blobs_of(text).keys()

    async def load(self, database: Database, ids: Iterable[str], shared: RecentValues) -> None:
        """`shared` has other runs' last deltas. A child's argument often follows its sibling's."""
        self.unload()
        self.loaded = await loading.load(database, ids, shared.values | self.recent.values)
        for value in self.loaded.values():
            if value.base is not None:
                shared.add(value)

    def unload(self) -> None:
        for value in self.loaded.values():
            self.recent.add(value)
        self.loaded = {}

    def to_store(self, events: Sequence[Event], smallest: int = BLOB_BYTES) -> list[Raw]:
        """Return the payloads that should be blobs. Call it for every turn, replayed or new."""
        chosen = []
        for event, payload in payloads_in(events):
            if (size := len(payload)) < GROWING_BYTES:
                continue
            kind = type(event), getattr(event, "name", "")
            last, growths = self._growth.get(kind, (size, 0))
            growths = growths + (size > last) if size >= last else 0
            self._growth[kind] = size, growths
            if isinstance(event, WorkflowCompleted | UpdateCompleted):
                # A caller is waiting for it, and would need another round trip.
                if size > INLINE_BYTES:
                    chosen.append(payload)
            elif size > smallest or (growths >= _GROWTHS and smallest == BLOB_BYTES):
                chosen.append(payload)
        return chosen


def all_small(events: Sequence[Event]) -> bool:
    """Quickly test that no payload could become a blob. Every turn pays for this."""
    for event in events:
        if type(event) is ActivityCompleted or type(event) is WorkflowCompleted:
            size = len(event.result)
        elif type(event) is ActivityScheduled:
            size = len(event.args) + len(event.keywords)
        elif type(event) is WorkflowStarted and event.task is None:
            size = len(event.args)
        else:
            size = sum(len(payload) for _, payload in payloads_in(event))
        if size >= GROWING_BYTES:
            return False
    return True


def first_that_fit(texts: Iterable[str | None], max_bytes: int) -> tuple[int, dict[str, int]]:
    """Return how many of the texts can have their blobs loaded at once, and those blobs' sizes.

    That includes the first text that has any, however large they are.
    """
    count, sizes, total = 0, dict[str, int](), 0
    for text in texts:
        new = {id: size for id, size in blobs_of(text or "").items() if id not in sizes}
        total += sum(new.values())
        if sizes and new and total > max_bytes:
            break
        sizes |= new
        count += 1
    return count, sizes
