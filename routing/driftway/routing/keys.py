"""The names of streams and channels."""

from typing import Literal

StreamKind = Literal["runs", "tasks"]

GROUP = "workers"


def stream(namespace: str, queue: str, kind: StreamKind, marker: str) -> str:
    """One queue's streams share a hash tag, so that one command can read them all.

    No queue or marker has a brace, so no two partitions share a name.
    """
    return f"{namespace}:{{{namespace}:{queue}}}:{kind}:{marker}"


def marker_of(stream: str) -> str:
    return stream.rpartition("}:")[2].partition(":")[2]


def channel(namespace: str, listener: str) -> str:
    return f"{namespace}:to:{listener}"
