"""The large values that a run has lately stored or loaded. The next one is often much the same."""

from driftway.model.blob_references import Value
from driftway.model.limits import MIB

_MAX_BASE_BYTES = 64 * MIB
"""A larger value is not kept, and is never part of a delta."""
_MIN_BASE_BYTES = 1024
_MAX_VALUES = 64
_SPARE_BYTES = 2 * MIB
_PROBES = 8
_PROBE_BYTES = 48
_PROBE_REACH = 256 * 1024
"""How far a piece of an earlier value may have moved, and still be found."""


class RecentValues:
    """Keeps about the two largest of the values that it is given, and a few small ones."""

    __slots__ = ("_max_bytes", "size", "values")

    def __init__(self, max_bytes: int | None = None) -> None:
        """With `max_bytes`, it keeps as many values as fit in that."""
        self._max_bytes = max_bytes
        self.values: dict[str, Value] = {}
        """By blob id, the oldest first."""
        self.size = 0

    def would_keep(self, size: int) -> bool:
        return size <= _MAX_BASE_BYTES and (self._max_bytes is None or size <= self._max_bytes)

    def add(self, value: Value) -> None:
        """Keep a value. It takes the place of its base."""
        if not self.would_keep(len(value.data)):
            return
        self._drop(value.id)
        if value.base is not None:
            self._drop(value.base)
        self.values[value.id] = value
        self.size += len(value.data)
        limit = self._max_bytes
        if limit is None:
            limit = 2 * max(len(each.data) for each in self.values.values()) + _SPARE_BYTES
        while self.size > limit or len(self.values) > _MAX_VALUES:
            self._drop(next(iter(self.values)))

    def _drop(self, id: str) -> None:
        if (value := self.values.pop(id, None)) is not None:
            self.size -= len(value.data)


def most_similar(data: bytes, earlier: list[Value]) -> Value | None:
    """Return the earlier value of which most samples occur in `data`, if at least a few do."""
    best, most = None, 1
    for value in reversed(earlier):
        if not _MIN_BASE_BYTES <= len(value.data) <= _MAX_BASE_BYTES:
            continue
        found, last = 0, len(value.data) - _PROBE_BYTES
        for n in range(1, _PROBES + 1):
            at = last * n // _PROBES - _PROBE_BYTES  # The very end changes when a list grows.
            sample = value.data[at : at + _PROBE_BYTES]
            found += data.find(sample, max(at - _PROBE_REACH, 0), at + _PROBE_REACH) >= 0
        if found > most:
            best, most = value, found
        if most == _PROBES:
            break
    return best
