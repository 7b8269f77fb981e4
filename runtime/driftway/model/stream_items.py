"""The items of a run's stream: encoding one, and what a reader gets."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

from driftway.model.errors import PayloadError
from driftway.model.limits import MIB, STREAM_ITEM_BYTES
from driftway.model.payloads.serializer import encode_untyped

T = TypeVar("T", covariant=True)


class StreamItem(Struct, Generic[T], frozen=True):
    """One value from a run's stream, as `Run.stream` gives it.

    ```python
    async for item in run.stream():
        print(item.cursor, item.source, item.value)
    ```
    """

    value: T
    cursor: int
    """Pass it as `after` to continue from here. Cursors increase, but are not consecutive."""
    source: Literal["workflow", "activity"]
    generation: int
    """The run's position in its chain of continue-as-new calls and resets."""
    activity: str | None
    """The name of the activity that emitted it."""
    step: int | None
    """Tells one activity call from the others of its generation."""
    attempt: int | None
    """Rises whenever the call's code starts again, whether after a failure or a worker's crash.
    An item with a higher attempt supersedes the call's earlier items."""


def encode_item(value: object) -> bytes:
    data = encode_untyped(value, "The value given to emit()")
    if len(data) > STREAM_ITEM_BYTES:
        raise PayloadError(
            f"The value given to emit() is {len(data):,} bytes of JSON, and the limit is "
            f"{STREAM_ITEM_BYTES // MIB} MiB. Emit it in parts."
        )
    return data
