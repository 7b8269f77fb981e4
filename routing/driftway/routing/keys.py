"""The Redis keys of streams and channels. Releases share them during a rolling upgrade."""

from typing import Literal

StreamKind = Literal["runs", "inputs", "tasks"]
"""`runs` has new starts, and `inputs` the runs that have a message or a step's outcome to read."""

GROUP = "workers"


def _slot(namespace: str) -> str:
    """The prefix that puts a key or a channel in the namespace's hash slot."""
    return f"{namespace}:{{{namespace}}}"


def stream(
    namespace: str, queue: str, kind: StreamKind, marker: str, clustered: bool = False
) -> str:
    """Return a stream's key. On a cluster they share a hash slot, so one command can read them all.

    Queues and compatibility markers cannot contain braces, so no two streams get the same key.
    """
    prefix = _slot(namespace) if clustered else namespace
    return f"{prefix}:{{{namespace}:{queue}}}:{kind}:{marker}"


def marker_of(stream: str) -> str:
    return stream.rpartition("}:")[2].partition(":")[2]


def channel(namespace: str, listener: str, clustered: bool = False) -> str:
    return f"{_slot(namespace) if clustered else namespace}:to:{listener}"


def fetch_channel(namespace: str, listener: str) -> str:
    """Return the channel that carries the keys of a listener's large messages."""
    return f"{_slot(namespace)}:fetch:{listener}"


def large_message(namespace: str, id: str) -> str:
    return f"{_slot(namespace)}:message:{id}"


def probe(namespace: str) -> str:
    """Return a key that never exists. Only the namespace's primary accepts a write to it."""
    return f"{_slot(namespace)}:probe"
