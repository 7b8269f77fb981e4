"""`Blob`, with which a workflow passes a value between activities and never loads it."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, Generic, Protocol, TypeVar

from driftway.model.blob_references import BLOB_PREFIX, BlobError, mentions
from driftway.model.errors import DefinitionError, UsageError
from driftway.model.ids import new_id
from driftway.model.payloads.serializer import UNTYPED, Serializer, encode_untyped
from driftway.model.payloads.typed_references import TypedReference
from driftway.workflow.attempt import ATTEMPT

T = TypeVar("T")
V = TypeVar("V")

_WHAT = "The blob's value"


class BlobStore(Protocol):
    """Where the running activity's blobs go. Its methods must run on `loop`."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop: ...
    async def put(self, data: bytes, /) -> str: ...
    async def get(self, id: str, size: int, /) -> bytes: ...


BLOB_STORE: ContextVar[Callable[[], BlobStore]] = ContextVar("blob_store")
"""Set wherever a worker runs an activity. Most activities never need the store to exist."""


class Blob(TypedReference, Generic[T], frozen=True):
    """A reference to a stored value of type `T`. Passing it costs the same at any size.

    Activities make and read blobs, and so do clients with `put_blob` and `get_blob`. Workflow code
    only passes them on. The value is kept for as long as any run that has had the reference.

    ```python
    @activity
    async def extract(day: date) -> Blob[list[Row]]:
        return await Blob.put(await read_rows(day))


    @activity
    async def total(rows: Blob[list[Row]]) -> int:
        return sum(row.amount for row in await rows.get())
    ```
    """

    @staticmethod
    async def put(value: V) -> "Blob[V]":
        """Store a value. For async activities."""
        if _called_directly():
            return Blob.in_memory(value)
        store, data = _store(), encode_value(value)
        return reference_to(await _run(store, store.put(data)), data, value)

    @staticmethod
    def put_sync(value: V) -> "Blob[V]":
        """Store a value. For plain `def` activities."""
        if _called_directly():
            return Blob.in_memory(value)
        store, data = _blocking_store("Blob.put(value)"), encode_value(value)
        id = asyncio.run_coroutine_threadsafe(store.put(data), store.loop).result()
        return reference_to(id, data, value)

    @staticmethod
    def in_memory(value: V) -> "Blob[V]":
        """Make a blob that is not stored, for a test that calls an activity directly."""
        return _InMemory(f"in-memory:{new_id()}", len(encode_value(value)), value)

    async def get(self) -> T:
        """Load the value, as the type in this blob's annotation. For async activities."""
        store = _store()
        return decode_value(self, await _run(store, store.get(stored_id(self), self.size)))

    def get_sync(self) -> T:
        """Load the value. For plain `def` activities."""
        id, store = stored_id(self), _blocking_store("blob.get()")
        loading = asyncio.run_coroutine_threadsafe(store.get(id, self.size), store.loop)
        return decode_value(self, loading.result())


class _InMemory(Blob[Any], frozen=True):
    value: Any

    async def get(self) -> Any:
        return self.value

    def get_sync(self) -> Any:
        return self.value


def encode_value(value: object) -> bytes:
    return encode_untyped(value, _WHAT)


def reference_to(id: str, data: bytes, value: V) -> Blob[V]:
    return Blob(BLOB_PREFIX + id, len(data)).typed(_own_type(value))


def stored_id(blob: Blob[Any]) -> str:
    """Return the id under which the store has the blob."""
    if not isinstance(blob, Blob):
        raise UsageError(f"Expected a Blob, not {type(blob).__name__}. Annotate it as Blob[...].")
    id = blob.id.removeprefix(BLOB_PREFIX)
    if mentions(f'"{blob.id}"'.encode()) != {id}:
        raise BlobError(
            f"{blob.id[:80]!r} is not the id of a stored blob. Make one with Blob.put in an "
            "activity, or with client.put_blob."
        )
    return id


def decode_value(blob: Blob[V], data: bytes) -> V:
    value: V = _serializer(blob.annotation).decode(data)
    return value


@functools.lru_cache(maxsize=1024)
def _serializer(annotation: Any) -> Serializer:
    return UNTYPED if annotation is Any else Serializer(annotation, _WHAT)


def _own_type(value: object) -> Any:
    """Guess the annotation for a blob that is read before it has been passed to anything."""
    kind: Any = type(value)
    if kind is list and isinstance(value, list) and len(items := set(map(type, value))) == 1:
        kind = kind[items.pop()]
    try:
        return _serializer(kind).annotation
    except DefinitionError:
        return Any


def _called_directly() -> bool:
    return BLOB_STORE.get(None) is None and ATTEMPT.get(None) is not None


def _store() -> BlobStore:
    if (make := BLOB_STORE.get(None)) is None:
        raise UsageError(
            "Only an activity can store or load a Blob. In workflow code, pass the blob to an "
            "activity. Elsewhere, use client.put_blob and client.get_blob."
        )
    return make()


def _blocking_store(instead: str) -> BlobStore:
    store = _store()
    if _is_running(store.loop):
        raise UsageError(f"This would block the event loop. Use `await {instead}` here.")
    return store


def _is_running(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


async def _run(store: BlobStore, work: Coroutine[Any, Any, V]) -> V:
    if _is_running(store.loop):
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, store.loop))
