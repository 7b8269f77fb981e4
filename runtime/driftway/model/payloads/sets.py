"""Sets that iterate in insertion order, whatever the hash seed of the process."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from collections.abc import Set as AbstractSet
from datetime import timedelta
from decimal import Decimal
from typing import Any, Self
from uuid import UUID

_UNSEEDED: set[object] = {kind.__hash__ for kind in (int, float, Decimal, UUID, timedelta)}


def hashes_alike_everywhere(member: Any) -> bool:
    """Return whether the member's hash is independent of the process's hash seed."""
    if isinstance(member, tuple | frozenset):
        return all(map(hashes_alike_everywhere, member))
    if dataclasses.is_dataclass(member) and type(member).__hash__ is not object.__hash__:
        fields = dataclasses.fields(member)
        return all(hashes_alike_everywhere(getattr(member, field.name)) for field in fields)
    return type(member).__hash__ in _UNSEEDED


def _in_order(members: Iterable[Any]) -> Iterable[Any]:
    """Sort a built-in set, whose own order differs between processes. Leave others as they are."""
    return sorted(members, key=repr) if type(members) in (set, frozenset) else members


class _Ordered:
    """The methods that both classes share.

    The built-in base holds the members, `_order` the order.
    """

    _order: dict[Any, None]

    def __init__(self, members: Iterable[Any] = ()) -> None: ...

    def __iter__(self) -> Iterator[Any]:
        return iter(self._order)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)

    def _shown(self) -> str:
        return f"{{{', '.join(map(repr, self))}}}" if self._order else ""

    def copy(self) -> Self:
        return type(self)(self)

    def union(self, *others: Iterable[Any]) -> Self:
        return type(self)([*self, *(member for other in others for member in _in_order(other))])

    def intersection(self, *others: Iterable[Any]) -> Self:
        kept = set(self._order).intersection(*others)
        return type(self)(member for member in self if member in kept)

    def difference(self, *others: Iterable[Any]) -> Self:
        kept = set(self._order).difference(*others)
        return type(self)(member for member in self if member in kept)

    def symmetric_difference(self, other: Iterable[Any]) -> Self:
        theirs = type(self)(other)
        return self.difference(theirs).union(theirs.difference(self))

    def __or__(self, other: Any) -> Any:
        return self.union(other) if _is_set(other) else NotImplemented

    def __and__(self, other: Any) -> Any:
        return self.intersection(other) if _is_set(other) else NotImplemented

    def __sub__(self, other: Any) -> Any:
        return self.difference(other) if _is_set(other) else NotImplemented

    def __xor__(self, other: Any) -> Any:
        return self.symmetric_difference(other) if _is_set(other) else NotImplemented

    def __ror__(self, other: Any) -> Any:
        return like(other, other) | self if _is_set(other) else NotImplemented

    def __rand__(self, other: Any) -> Any:
        return like(other, self & other) if _is_set(other) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return like(other, other) - self if _is_set(other) else NotImplemented

    def __rxor__(self, other: Any) -> Any:
        return like(other, other) ^ self if _is_set(other) else NotImplemented


def _is_set(value: object) -> bool:
    return isinstance(value, set | frozenset)


class OrderedFrozenSet(_Ordered, frozenset[Any]):
    def __new__(cls, members: Iterable[Any] = ()) -> Self:
        order = dict.fromkeys(list(_in_order(members)))
        made = frozenset.__new__(cls, order)
        made._order = order
        return made

    def __repr__(self) -> str:
        return f"frozenset({self._shown()})"


class OrderedSet(_Ordered, set[Any]):
    def __init__(self, members: Iterable[Any] = ()) -> None:
        # Through a list, as dict.fromkeys reads a set's hash table directly.
        self._order = dict.fromkeys(list(_in_order(members)))
        set.__init__(self, self._order)

    def __repr__(self) -> str:
        return self._shown() or "set()"

    def add(self, member: Any) -> None:
        set.add(self, member)
        self._order[member] = None

    def discard(self, member: Any) -> None:
        set.discard(self, member)
        self._order.pop(frozenset(member) if isinstance(member, set) else member, None)

    def remove(self, member: Any) -> None:
        set.remove(self, member)
        self.discard(member)

    def pop(self) -> Any:
        if not self:
            raise KeyError("pop from an empty set")
        member, _ = self._order.popitem()
        set.remove(self, member)
        return member

    def clear(self) -> None:
        set.clear(self)
        self._order.clear()

    def update(self, *others: Iterable[Any]) -> None:
        for other in others:
            for member in _in_order(other):
                self.add(member)

    def difference_update(self, *others: Iterable[Any]) -> None:
        for member in set().union(*others):
            self.discard(member)

    def intersection_update(self, *others: Iterable[Any]) -> None:
        self.difference_update(self.difference(self.intersection(*others)))

    def symmetric_difference_update(self, other: Iterable[Any]) -> None:
        for member in OrderedSet(other):
            (self.discard if member in self else self.add)(member)

    def _in_place(self, change: Any, other: object) -> Any:
        if not _is_set(other):
            return NotImplemented
        change(other)
        return self

    def __ior__(self, other: Any) -> Any:
        return self._in_place(self.update, other)

    def __iand__(self, other: Any) -> Any:
        return self._in_place(self.intersection_update, other)

    def __isub__(self, other: Any) -> Any:
        return self._in_place(self.difference_update, other)

    def __ixor__(self, other: Any) -> Any:
        return self._in_place(self.symmetric_difference_update, other)


def like(original: AbstractSet[Any], members: Collection[Any]) -> OrderedSet | OrderedFrozenSet:
    """Return an ordered set of the members, which is frozen if `original` is frozen."""
    return OrderedSet(members) if isinstance(original, set) else OrderedFrozenSet(members)
