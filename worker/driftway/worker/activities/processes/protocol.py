"""The messages between a worker and an activity process: tagged MessagePack, after its length.

Payloads travel as the JSON that history stores. Both ends run the same release of Driftway, so a
message can be added or changed freely.
"""

import struct
from typing import Any, Literal

from msgspec import Struct, msgpack

from driftway.worker.activities.processes.references import Reference

LENGTH = struct.Struct("!I")
MAX_MESSAGE_BYTES = 2**30


class _Message(Struct, tag=True, frozen=True, array_like=True):
    pass


class Plugin(Struct, frozen=True):
    """A payload codec, an interceptor or a password callback of the worker."""

    kind: str
    """The name of its class or function."""
    reference: Reference | None


class Setup(_Message, frozen=True):
    """The first message to a process: how to rebuild the worker's app and settings."""

    path: list[str]
    argv: list[str]
    modules: list[Reference]
    activities: dict[str, Reference]
    lifespan: Reference | None
    settings: dict[str, str]
    plugins: dict[str, list[Plugin]]
    log_levels: dict[str, int]
    django_databases: dict[str, str] | None
    """If the worker has set Django up, the name of each database, which a test runner changes."""


class Call(_Message, frozen=True):
    name: str
    args: bytes
    keywords: bytes
    workflow_id: str | None
    key: str
    attempt: int
    progress: bytes | None
    headers: dict[str, str]
    token: str
    trace: dict[str, str]


class Draining(_Message, frozen=True):
    """The worker has started to shut down."""


class Ready(_Message, frozen=True):
    """The process has imported the app and opened its resources."""


class Heartbeat(_Message, frozen=True):
    progress: bytes | None
    """None if it has not changed."""


class TokenIssued(_Message, frozen=True):
    pass


class Emitted(_Message, frozen=True):
    item: bytes


class Log(_Message, frozen=True):
    record: str
    """The attributes of a `logging.LogRecord`, as JSON."""


class Completed(_Message, frozen=True):
    result: bytes


class Deferred(_Message, frozen=True):
    """The activity called `complete_later()`."""


Stage = Literal["arguments", "progress", "code", "result"]


class Failed(_Message, frozen=True):
    stage: Stage
    failure: bytes
    """A `Failure`, as JSON."""
    classes: list[str]
    """The names of the exception's class and its bases, for `Retry(non_retryable=...)`."""
    retry_after: float | None


Reply = Ready | Completed | Deferred | Failed

TO_PROCESS: msgpack.Decoder[Setup | Call | Draining] = msgpack.Decoder(Setup | Call | Draining)
TO_WORKER: msgpack.Decoder[Reply | Heartbeat | TokenIssued | Emitted | Log] = msgpack.Decoder(
    Reply | Heartbeat | TokenIssued | Emitted | Log
)
_ENCODER = msgpack.Encoder()


def frame(message: Any) -> bytearray:
    data = bytearray(LENGTH.size)
    _ENCODER.encode_into(message, data, LENGTH.size)
    LENGTH.pack_into(data, 0, len(data) - LENGTH.size)
    return data
