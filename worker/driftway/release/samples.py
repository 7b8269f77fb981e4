"""Made-up JSON values for annotations, to drive workflow code without production data.

The values depend only on the annotation and the literals, so they are the same in every process
and can be committed. Generators such as Hypothesis and Faker change their output between releases.
"""

import collections.abc
import dataclasses
import datetime
import decimal
import enum
import inspect
import itertools
import math
import types
import typing
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NotRequired, Required, TypeVar, get_args, get_origin

import msgspec
from msgspec import Raw, Struct

from driftway.model.errors import DefinitionError, PayloadError
from driftway.model.payloads.converters import converter_for
from driftway.model.payloads.decoders import alias_target, is_record, required_fields, substitute
from driftway.model.payloads.pydantic_models import is_model
from driftway.model.payloads.serializer import Serializer
from driftway.model.payloads.signatures import NO_KEYWORDS, Signature
from driftway.model.payloads.values import to_json

T = TypeVar("T")

Constant = str | int | float
"""A value that the workflow's source compares with."""

MOST = 24
"""The most samples of one annotation or signature."""

_DEEPEST = 12
# Tried when a pattern or a validator refuses the plain samples.
_FORMATTED: tuple[Any, ...] = (
    *("user@example.com", "https://example.com/", "EUR", "US", "en", "abc", "ABC-123", "12345"),
    *("+15555550100", "192.0.2.1", "2001:db8::1", "2030-01-02", "2030-01-02T03:04:05Z"),
    *(
        "2000-01-02",
        "2000-01-02T03:04:05Z",
        "2030-01-02T03:04:05",
        str(uuid.UUID(int=1, version=4)),
    ),
    *(1, 0.5, 18, 100, 2030, -1),
)
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length")


class SampleCall(Struct, frozen=True):
    """The arguments of one call, in the form that events store."""

    args: Raw
    keywords: Raw = NO_KEYWORDS


def sample_values(serializer: Serializer, literals: Iterable[Constant] = ()) -> list[Raw]:
    """Return varied payloads that the serializer decodes, the most ordinary one first.

    The first few cover both booleans, each enum member and each union member. The list is empty
    if the type's validators refuse every value that was tried.

    ```python
    sample_values(Serializer(bool | None, "The answer"))  # true, false, null
    ```
    """
    values = _Sampler(literals).values(serializer.annotation, "value")
    payloads = (Raw(to_json(value)) for value in values)
    return [payload for payload in payloads if _succeeds(serializer.decode, payload)]


def sample_calls(signature: Signature, literals: Iterable[Constant] = ()) -> list[SampleCall]:
    """Return varied calls that the signature decodes, with defaults both given and omitted.

    ```python
    for call in sample_calls(signature, literals=["express", 100]):
        args, keywords = signature.decode_call(call.args, call.keywords)
    ```
    """
    sampler = _Sampler(literals)
    parameters = [p for p in signature.parameters if p.kind is not p.VAR_KEYWORD]
    choices = {p.name: sampler.values(p.annotation, p.name) for p in parameters}
    required = {p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL}
    calls = (_as_call(parameters, given) for given in _combinations(choices, required))
    fitting = (c for c in calls if _succeeds(signature.decode_call, c.args, c.keywords))
    return list(itertools.islice(fitting, MOST))


def _as_call(parameters: Sequence[inspect.Parameter], given: Mapping[str, Any]) -> SampleCall:
    present = [p for p in parameters if p.name in given]
    args = [given[p.name] for p in present if p.kind is not p.KEYWORD_ONLY]
    keywords = {p.name: given[p.name] for p in present if p.kind is p.KEYWORD_ONLY}
    return SampleCall(Raw(to_json(args)), Raw(to_json(keywords)) if keywords else NO_KEYWORDS)


def _succeeds(decode: Callable[..., object], *payloads: Raw) -> bool:
    try:
        decode(*payloads)
    except PayloadError:
        return False
    return True


def _distinct(values: Iterable[T]) -> Iterator[T]:
    seen: set[bytes] = set()
    for value in values:
        if (text := to_json(value)) not in seen:
            seen.add(text)
            yield value


def _combinations(
    choices: Mapping[str, Sequence[Any]], required: set[str]
) -> Iterator[dict[str, Any]]:
    """Yield values for the fields: first all varied together, then each varied alone."""
    choices = {name: values for name, values in choices.items() if values}
    if not required <= choices.keys():
        return iter(())
    longest = max(map(len, choices.values()), default=1)
    first, *together = (
        {name: values[n % len(values)] for name, values in choices.items()} for n in range(longest)
    )
    least = {name: value for name, value in first.items() if name in required}
    alone = (
        first | {name: values[n]}
        for n in range(1, longest)
        for name, values in choices.items()
        if n < len(values)
    )
    return _distinct(itertools.chain([first], together[:1], [least], together[1:], alone))


def _interleaved(lists: Iterable[Sequence[Any]]) -> list[Any]:
    rows = itertools.zip_longest(*lists, fillvalue=msgspec.UNSET)
    return [value for row in rows for value in row if value is not msgspec.UNSET]


def _bounds(metadata: Iterable[Any]) -> dict[str, Any]:
    """Return the constraints in `Annotated`. msgspec and pydantic give them the same names."""
    found: dict[str, Any] = {}
    for item in metadata:
        found |= _bounds(getattr(item, "metadata", ()))
        found |= {key: value for key in _BOUNDS if (value := getattr(item, key, None)) is not None}
    return found


class _Sampler:
    """Makes the values of one payload. It numbers the fields, so that no two look alike."""

    def __init__(self, literals: Iterable[Constant]) -> None:
        given = set(literals)
        self._texts = sorted(value for value in given if isinstance(value, str))
        self._numbers = sorted(
            value for value in given if not isinstance(value, str | bool) and math.isfinite(value)
        )
        self._counter = itertools.count(2)
        self._enclosing: list[Any] = []

    def values(self, annotation: Any, name: str, metadata: Sequence[Any] = ()) -> list[Any]:
        """Return JSON values of the annotation. `name` is that of the field that has it."""
        if len(self._enclosing) > _DEEPEST or self._enclosing.count(annotation) > 1:
            return []  # A type that contains itself ends in None or in an empty container.
        self._enclosing.append(annotation)
        candidates = _distinct(self._candidates(annotation, name, metadata))
        try:
            decode = Serializer(annotation, name).decode
        except DefinitionError:  # Only the pydantic model around it can read it.
            found = list(itertools.islice(candidates, MOST))
        else:
            fitting = (
                value
                for value in itertools.islice(candidates, MOST * 50)
                if _succeeds(decode, Raw(to_json(value)))
            )
            found = list(itertools.islice(fitting, MOST)) or [
                value for value in _FORMATTED if _succeeds(decode, Raw(to_json(value)))
            ]
        self._enclosing.pop()
        return found

    def _candidates(self, annotation: Any, name: str, metadata: Sequence[Any]) -> Iterable[Any]:
        origin, args = get_origin(annotation), get_args(annotation)
        cls: Any = origin or annotation
        if origin is Annotated and args[0] is Any and getattr(args[1], "examples", None):
            return list(args[1].examples)  # They say more than `Any` does.
        if origin in (Annotated, Required, NotRequired, typing.Final):
            return self.values(args[0], name, (*metadata, *args[1:]))
        if hasattr(annotation, "__supertype__"):
            return self.values(annotation.__supertype__, name, metadata)
        if hasattr(cls, "__value__"):
            return self.values(alias_target(annotation), name, metadata)
        if origin in (typing.Union, types.UnionType):
            # `typing` does not always preserve the order of the members.
            members = sorted(args, key=lambda arg: (arg is types.NoneType, _sort_name(arg)))
            return _interleaved(
                self.values(arg, name, metadata) for arg in members if arg is not msgspec.UnsetType
            )
        if origin is typing.Literal:
            return sorted((_plain(arg) for arg in args), key=to_json)
        if annotation is None or annotation is types.NoneType:
            return [None]
        if annotation in (Any, object) or not isinstance(cls, type):
            return self._untyped(name)
        if isinstance(cls, enum.EnumType):
            return [_plain(member) for member in list[Any](cls)]
        if converter := converter_for(cls):
            return self.values(converter.stored_as, name)
        if is_model(cls) or is_record(cls):
            return self._records(annotation, name)
        if issubclass(cls, Iterable) and not issubclass(cls, str | bytes | bytearray):
            return self._containers(cls, args, name, _bounds(metadata))
        return self._scalars(cls, name, _bounds(metadata))

    def _untyped(self, name: str) -> list[Any]:
        texts, numbers = self.values(str, name), self.values(int, name)
        records = self.values(dict[str, int], name)
        return _interleaved([texts, numbers, records, [texts[:2]], [True, False], [None]])

    def _scalars(self, cls: type, name: str, bounds: Mapping[str, Any]) -> Sequence[Any]:
        n = next(self._counter)
        if cls is bool:
            return [n % 2 == 0, n % 2 == 1]
        if issubclass(cls, str):
            shortest, longest = bounds.get("min_length", 0), bounds.get("max_length", 200)
            texts = [f"{name}-{n}", f"other-{name}-{n}", *self._texts]
            return [text.ljust(shortest, "x")[-longest:] for text in texts] + [""] * (not shortest)
        if issubclass(cls, int):
            return [int(number) for number in self._amounts(n, bounds)]
        if issubclass(cls, float):
            return [float(number) for number in self._amounts(n + 0.5, bounds)]
        if issubclass(cls, decimal.Decimal):
            return [str(number) for number in self._amounts(n + 0.5, bounds)]
        if issubclass(cls, bytes | bytearray):
            return [_plain(f"{name}-{n}".encode().ljust(bounds.get("min_length", 0), b"x"))]
        # Far enough ahead that a workflow which sleeps until then does wait.
        moment = datetime.datetime(2100, 1, 1, n % 24, tzinfo=datetime.UTC) + datetime.timedelta(n)
        past = moment.replace(year=2000)
        known: dict[type, list[Any]] = {
            datetime.datetime: [moment, past],
            datetime.date: [moment.date(), past.date()],
            datetime.time: [moment.time()],
            datetime.timedelta: [datetime.timedelta(minutes=n), datetime.timedelta(days=n)],
            uuid.UUID: [uuid.UUID(int=n, version=4), uuid.UUID(int=n + 1000, version=4)],
        }
        return _plain(known.get(cls, _FORMATTED))  # type: ignore[no-any-return]

    def _amounts(self, small: float, bounds: Mapping[str, Any]) -> list[float]:
        """Return numbers within the bounds. The first is small, as it may be a loop's count."""
        edges = [float(bounds[key]) for key in ("gt", "ge", "lt", "le") if key in bounds]
        numbers = [small, small + 1000, 0]
        numbers += [number + step for step in (0, 1, -1) for number in self._numbers]
        numbers += [edge + step for edge in edges for step in (small, -small, 0, 1, -1)]
        numbers += [sum(edges) / 2] * (len(edges) == 2)
        if unit := float(bounds.get("multiple_of", 0)):
            numbers = [math.ceil(number / unit) * unit for number in numbers]
        return [
            number
            for number in numbers
            if bounds.get("gt", -math.inf) < number < bounds.get("lt", math.inf)
            and bounds.get("ge", -math.inf) <= number <= bounds.get("le", math.inf)
        ]

    def _containers(
        self, cls: type, args: Sequence[Any], name: str, bounds: Mapping[str, Any]
    ) -> Iterable[Any]:
        if cls is tuple and args and args[-1] is not ...:
            choices = {str(n): self.values(arg, name) for n, arg in enumerate(args)}
            return (list(row.values()) for row in _combinations(choices, set(choices)))
        size = min(max(2, bounds.get("min_length", 0)), bounds.get("max_length", math.inf))
        is_mapping = issubclass(cls, collections.abc.Mapping)
        items = self.values(args[is_mapping] if len(args) > is_mapping else Any, name)
        if not items:
            return [{} if is_mapping else []]
        rows = [[items[(n + k) % len(items)] for k in range(size)] for n in range(len(items))]
        rows[1:1] = [items[:1], []]
        if not is_mapping:
            return rows
        keys = [str(key) for key in self.values(args[0] if args else str, "key")]
        # The source's literals may be the keys that it looks up.
        named = [dict.fromkeys(self._texts, item) for item in items[:3] if self._texts]
        return _interleaved([named, [dict(zip(keys, row, strict=False)) for row in rows]])

    def _records(self, annotation: Any, name: str) -> Iterable[Any]:
        cls: Any = get_origin(annotation) or annotation
        if is_model(cls):
            fields = cls.model_fields
            choices = {
                key: self.values(field.annotation, key, field.metadata)
                for key, field in fields.items()
            }
            required = {key for key, field in fields.items() if field.is_required()}
        else:
            hints = typing.get_type_hints(cls, include_extras=True)
            needed = required_fields(cls, hints)
            choices = {
                key: self.values(substitute(hints.get(key, Any), annotation), key) for key in needed
            }
            required = {key for key in needed if needed[key]}
            if dataclasses.is_dataclass(cls):
                for field in dataclasses.fields(cls):
                    if not field.init and field.name not in required:
                        del choices[field.name]  # The class computes it.
        decode = Serializer(annotation, name).decode

        def fits(row: Mapping[str, Any]) -> bool:
            return _succeeds(decode, Raw(to_json(_stored_form(cls, row))))

        if not any(map(fits, itertools.islice(_combinations(choices, required), MOST))):
            choices = _repaired(choices, decode, cls)
        return (_stored_form(cls, row) for row in _combinations(choices, required))


def _repaired(
    choices: Mapping[str, list[Any]], decode: Callable[[Raw], object], cls: Any
) -> dict[str, list[Any]]:
    """Return the choices with formatted values for the fields that the class's validators refuse.

    A value is kept for a field if the class accepts it, or if its error names one field fewer.
    """

    def faults(row: Mapping[str, Any]) -> int:
        try:
            decode(Raw(to_json(_stored_form(cls, row))))
        except PayloadError as error:
            return 1 + _error_count(error)
        return 0

    repaired = {key: values for key, values in choices.items() if values}
    row = {key: values[0] for key, values in repaired.items()}
    for key, values in repaired.items():
        scored = [(faults(row | {key: value}), value) for value in (*values, *_FORMATTED)]
        fewest = min(score for score, _ in scored)
        if fewest < faults(row):
            repaired[key] = [value for score, value in scored if score == fewest]
            row[key] = repaired[key][0]
    return repaired


def _error_count(error: BaseException) -> int:
    """Return how many fields pydantic refused. Other validators stop at the first."""
    cause: BaseException | None = error
    while cause is not None:
        if count := getattr(cause, "error_count", None):
            return int(count())
        cause = cause.__context__
    return 1


def _stored_form(cls: Any, row: Mapping[str, Any]) -> Any:
    """Return a record's JSON value, given the values of its fields by name."""
    if getattr(cls, "__pydantic_root_model__", False):
        return row.get("root")
    if issubclass(cls, tuple):
        return list(row.values())
    if not issubclass(cls, Struct):
        return dict(row)
    config = cls.__struct_config__
    tag = {} if config.tag is None else {config.tag_field: config.tag}
    stored = tag | {
        f.encode_name: row[f.name] for f in msgspec.structs.fields(cls) if f.name in row
    }
    return list(stored.values()) if config.array_like else stored


def _plain(value: object) -> Any:
    return msgspec.json.decode(to_json(value))


def _sort_name(annotation: Any) -> str:
    cls = get_origin(annotation) or annotation
    inner = sorted(map(_sort_name, get_args(annotation)))
    return f"{getattr(cls, '__name__', type(cls).__name__)}{inner}"
