"""Read runs' streams: from Postgres, whenever Redis announces items, with polling as a fallback."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from driftway.client.errors import RunNotFoundError
from driftway.model.envelopes import SEALED, PayloadEnvelope, SealedError
from driftway.model.errors import DriftwayError, UsageError
from driftway.model.payloads.serializer import UNTYPED, Serializer
from driftway.model.stream_items import StreamItem
from driftway.store.batcher import Batcher
from driftway.store.database import Database, LockTimeoutError
from driftway.store.reads import run_streams as reads
from driftway.store.reads.run_streams import StoredBatch, StreamPage
from driftway.store.writes import run_streams as writes

T = TypeVar("T")

_POLL_SECONDS = 0.5
_CLOSED = "The client was closed while this stream was being read."
_split = msgspec.json.Decoder(list[Raw]).decode

_Read = tuple[str, int, "asyncio.Future[StreamPage]"]


def cursor_of(after: int | str | None) -> int:
    """Return the cursor that a caller gave, which may be text from a header or a form."""
    text = "" if after is None else str(after).strip()
    if not text:
        return 0
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise UsageError(f"{text[:40]!r} is not a cursor. Pass the `cursor` of a stream's item.")
    return int(text)


def decoder_of(annotation: object) -> Callable[[Raw], Any]:
    return (UNTYPED if annotation is Any else Serializer(annotation, "The stream's item")).decode


def items_of(
    batches: list[StoredBatch],
    after: int,
    envelope: PayloadEnvelope,
    decode: Callable[[Raw], T],
    redact: bool,
) -> Iterator[StreamItem[T]]:
    for batch in batches:
        try:
            values = _split(envelope.read_value(batch.items))
        except SealedError:
            if not redact:
                raise
            values = [Raw(msgspec.json.encode(SEALED))] * batch.count
        source: Any = "workflow" if batch.activity is None else "activity"
        origin = source, batch.generation, batch.activity, batch.step, batch.attempt
        for cursor, value in enumerate(values, batch.last_cursor - batch.count + 1):
            if cursor > after:
                yield StreamItem(decode(value), cursor, *origin)


def _fail(read: _Read, error: Exception) -> None:
    if not read[2].done():
        read[2].set_exception(error)


class StreamReader:
    """Owns the wake-ups of a client's open streams, and the batches in which they are read.

    `Run.stream` reads through it, and `Connection` passes it notifications. Those carry no items,
    so losing one only delays a reader until its next poll.
    """

    def __init__(self, database: Database, client: str) -> None:
        self._database = database
        self._client = client
        self._wakeups: dict[str, set[asyncio.Event]] = {}
        self._idle: dict[asyncio.Event, tuple[str, int]] = {}
        self._errors: dict[asyncio.Event, Exception] = {}
        self._reads: Batcher[_Read] = Batcher(self._read, _fail)
        self._watches: Batcher[str] = Batcher(self._watch, lambda run, error: None)
        self._closed = False

    async def pages(self, run: str, cursor: int, follow: bool) -> AsyncGenerator[list[StoredBatch]]:
        """Yield the batches after `cursor`. With `follow`, wait for more until the run closes."""
        wakeup, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wakeups.setdefault(run, set()).add(wakeup)
        watching, polled, end = False, False, None
        try:
            while not self._closed:
                wakeup.clear()
                future: asyncio.Future[StreamPage] = loop.create_future()
                self._reads.add((run, cursor, future))
                page = await future
                if page.batches:
                    watching &= not polled  # They came unannounced, so register again.
                    cursor, polled = page.batches[-1].last_cursor, False
                    yield page.batches
                end = end or page.newest  # Or a fast writer could keep a reader from ever ending.
                if page.has_more and (follow or cursor < (end or 0)):
                    continue
                if page.closed or not follow:
                    return
                if not watching:
                    watching = True
                    self._watches.add(run)
                polled = await self._sleep(run, cursor, wakeup)
            raise DriftwayError(_CLOSED)
        finally:
            self._wakeups[run].remove(wakeup)
            if not self._wakeups[run]:
                del self._wakeups[run]

    def waiting(self) -> list[tuple[str, int]]:
        """Return the run and the cursor of each reader that is waiting for more items."""
        return list(self._idle.values())

    def wake(self, run: str) -> None:
        for wakeup in self._wakeups.get(run, ()):
            wakeup.set()

    def fail(self, run: str, error: Exception) -> None:
        """Raise `error` in the readers that are waiting for this run."""
        for wakeup, (awaited, _) in self._idle.items():
            if awaited == run:
                self._errors[wakeup] = error
                wakeup.set()

    def wake_all(self) -> None:
        for run in self._wakeups:
            self.wake(run)

    def close(self) -> None:
        self._closed = True
        self._watches.abandon()
        self._reads.abandon(DriftwayError(_CLOSED))
        self.wake_all()

    async def _sleep(self, run: str, cursor: int, wakeup: asyncio.Event) -> bool:
        """Wait for a notification. Return True if it is time to poll instead."""
        self._idle[wakeup] = run, cursor
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await wakeup.wait()
            if wakeup in self._errors:
                raise self._errors[wakeup]
            return not wakeup.is_set()
        finally:
            self._errors.pop(wakeup, None)
            del self._idle[wakeup]

    async def _watch(self, runs: list[str]) -> None:
        with contextlib.suppress(LockTimeoutError):  # Without a watch, polling finds the items.
            await writes.watch(self._database, runs, self._client)
        for run in runs:
            self.wake(run)

    async def _read(self, batch: list[_Read]) -> None:
        runs, cursors, _ = zip(*batch, strict=True)
        try:
            pages = await reads.read(self._database, runs, cursors)
        except asyncio.CancelledError:
            for read in batch:
                _fail(read, DriftwayError(_CLOSED))
            raise
        for position, read in enumerate(batch):
            if position not in pages:
                _fail(read, RunNotFoundError("The run has been pruned, and its stream with it."))
            elif not read[2].done():
                read[2].set_result(pages[position])
