"""Examples of the JSON that a sender who follows an old contract may still send.

`samples` makes up values from live annotations. An old contract has only shapes.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, assert_never

from driftway.model.contracts import Function
from driftway.model.payloads import shapes as s
from driftway.model.payloads.fitting import Fitter

_MOST = 300
"""The limit on the examples of one type, whose number otherwise multiplies with its depth."""


_UNKNOWN = "unknown value"


class TolerantFitter(Fitter):
    """Lets the example of an unannotated value fit anything, so adding an annotation is safe."""

    def misfit(self, shape: s.Shape, data: Any, lax: bool = False) -> str | None:
        unknown = isinstance(data, str) and data.startswith(_UNKNOWN)
        return None if unknown else super().misfit(shape, data, lax)


class Examples:
    """Makes JSON in which every optional part, union member and enum member appears at least once.

    No two scalars are equal, so that a swap shows.
    """

    def __init__(self, types: s.Types) -> None:
        self._types = types
        self._count = 100
        self._enclosing: list[str] = []

    def calls(self, function: Function) -> list[list[Any]]:
        """Return lists of positional arguments."""
        given = [p for p in function.parameters if p.kind in ("positional", "*args")]
        rows = _vary([self.values(parameter.shape) for parameter in given])
        required = sum(parameter.required for parameter in given)
        return rows + [row[:count] for row in rows[:1] for count in range(required, len(given))]

    def values(self, shape: s.Shape) -> list[Any]:
        return list(islice(self._values(shape), _MOST))

    def _values(self, shape: s.Shape) -> Iterator[Any]:
        match shape:
            case s.OneOf(members):
                for member in sorted(members, key=lambda member: member == "none"):
                    yield from self.values(member)
            case s.Choice(values):
                yield from values
            case s.ListOf(item):
                yield from [[value] for value in self.values(item)] or [[]]
            case s.TupleOf(items):
                yield from _vary([self.values(item) for item in items])
            case s.DictOf(_, "any"):
                yield self._scalar("any")  # Senders may be passing the fields of any class.
            case s.DictOf(key, value):
                pairs = _vary([self.values(key), self.values(value)])
                yield from [{str(name): part} for name, part in pairs] or [{}]
            case s.Named(name):
                if name not in self._enclosing:
                    self._enclosing.append(name)
                    found = self._named(self._types[name])
                    self._enclosing.pop()
                    yield from found
            case "bool":
                yield from (True, False)
            case str():
                yield self._scalar(shape)
            case _:
                assert_never(shape)

    def _named(self, named: s.NamedType) -> list[Any]:
        if isinstance(named, s.Alias):
            return self.values(named.shape)
        if isinstance(named, s.Enumeration):
            return list(named.members.values())
        required = [field.name for field in named.fields if field.default is None]
        options = {field.name: self.values(field.shape) for field in named.fields}
        options = {name: values for name, values in options.items() if values or name in required}
        full = [dict(zip(options, row, strict=True)) for row in _vary(list(options.values()))]
        records = full + [{name: record[name] for name in required} for record in full[:1]]
        tag = dict([named.tag] if named.tag else [])
        tagged = [tag | record for record in records]
        return [list(record.values()) for record in tagged] if named.array else [*tagged]

    def _scalar(self, scalar: s.Scalar) -> Any:
        self._count = count = self._count + 1
        day = f"{1900 + count % 8000}-01-02"
        return {
            "any": f"{_UNKNOWN} {count}",
            "none": None,
            "int": count,
            "float": count + 0.5,
            "str": f"text {count}",
            "bytes": f"{count:08d}",
            "decimal": f"{count}.25",
            "uuid": f"00000000-0000-4000-8000-{count:012d}",
            "datetime": f"{day}T03:04:05Z",
            "date": day,
            "time": f"03:04:05.{count:06d}",
            "timedelta": f"PT{count}S",
        }[scalar]


def _vary(options: Sequence[list[Any]]) -> list[list[Any]]:
    """Return the row of first options, and each row that differs from it in one place."""
    if not all(options):
        return []
    first = [values[0] for values in options]
    return [first] + [
        [*first[:index], value, *first[index + 1 :]]
        for index, values in enumerate(options)
        for value in values[1:]
    ]
