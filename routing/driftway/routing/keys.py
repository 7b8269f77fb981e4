"""The Redis keys of streams and channels. Releases share them during a rolling upgrade."""

from typing import Literal

StreamKind = Literal["runs", "tasks"]

GROUP = "workers"


def stream(namespace: str, queue: str, kind: StreamKind, marker: str) -> str:
    """Return a stream's key. A queue's streams share a hash tag, so one command can read them all.

    Queues and compatibility markers cannot contain braces, so no two streams get the same key.
    """
    return f"{namespace}:{{{namespace}:{queue}}}:{kind}:{marker}"


def marker_of(stream: str) -> str:
    return stream.rpartition("}:")[2].partition(":")[2]


def channel(namespace: str, listener: str) -> str:
    return f"{namespace}:to:{listener}"
