"""Build the form for a signal, an update or a query from its contract, and read it back."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from driftway.console import forms
from driftway.model.contracts import Function, Parameter
from driftway.model.errors import UsageError
from driftway.model.events import to_text
from driftway.model.payloads import shapes as s
from driftway.model.payloads.json_text import compact

_MAX_INPUTS = 40
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_TEXT_EXAMPLES = {
    "str": "",
    "decimal": "19.99",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "datetime": "2031-05-01T09:00:00Z",
    "date": "2031-05-01",
    "time": "09:00:00",
    "timedelta": "PT90S",
    "bytes": "Base64",
}
_SCALAR_EXAMPLES = {"int": 0, "float": 0, "bool": False, "any": None, "none": None}


class Input(Struct, frozen=True):
    """One control of the form: a parameter, or a field of a parameter that is a class."""

    name: str
    label: str
    type: str
    kind: Literal["text", "number", "choice", "json"]
    default: s.Default | None
    nullable: bool
    choices: Sequence[tuple[str, str]] = ()
    """Each option's JSON and its label."""
    example: str = ""

    @property
    def if_empty(self) -> str:
        """What an empty control sends, in words, or nothing if it must be filled in."""
        if isinstance(self.default, s.Constant):
            return to_text(self.default.value)
        if self.default is not None:
            return "its default"
        return "null" if self.nullable else '""' if self.type == "str" else ""

    def read(self, values: forms.Values) -> Raw | None:
        """Return the JSON of what was entered, or None if the default applies."""
        if (text := forms.text(values, self.name)) is None:
            if not self.if_empty:
                raise UsageError(f"{self.label} is empty. Give a value of the type {self.type}.")
            return None if self.default is not None else Raw(self.if_empty)
        if self.kind == "text":
            return Raw(to_text(text))
        if self.kind == "number" and not _NUMBER.fullmatch(text):
            raise UsageError(f"{self.label} is {text!r:.60}. Give a number, such as 12 or -0.5.")
        return compact(text, self.label, f"Give a value of the type {self.type}.")


def _example(shape: s.Shape, types: s.Types, depth: int = 0) -> Any:
    """Return an outline of the JSON that fits a shape."""
    named = types.get(shape.name) if isinstance(shape, s.Named) else None
    match named or shape:
        case _ if depth > 3:
            return None
        case s.ListOf(item):
            return [_example(item, types, depth + 1)]
        case s.TupleOf(items):
            return [_example(item, types, depth + 1) for item in items]
        case s.OneOf((first, *_)) | s.Alias(first):
            return _example(first, types, depth + 1)
        case s.Choice((value, *_)):
            return value
        case s.Enumeration(members):
            return next(iter(members.values()), None)
        case s.Record(fields, array, tag):
            parts = {field.name: _example(field.shape, types, depth + 1) for field in fields}
            parts = dict([tag] if tag else []) | parts
            return list(parts.values()) if array else parts
        case str(scalar):
            return _SCALAR_EXAMPLES.get(scalar, _TEXT_EXAMPLES.get(scalar))
    return {}


def _input(name: str, label: str, part: Parameter | s.Field, types: s.Types) -> Input:
    members = part.shape.members if isinstance(part.shape, s.OneOf) else (part.shape,)
    others = [member for member in members if member != "none"]
    shape = others[0] if len(others) == 1 else part.shape
    named = types.get(shape.name) if isinstance(shape, s.Named) else None
    head = name, label, s.show(part.shape)
    tail = part.default, "none" in members
    match named or shape:
        case "bool":
            return Input(*head, "choice", *tail, [("true", "true"), ("false", "false")])
        case s.Choice(values):
            return Input(*head, "choice", *tail, [(to_text(each), str(each)) for each in values])
        case s.Enumeration(options, flags=False):
            return Input(*head, "choice", *tail, [(to_text(v), k) for k, v in options.items()])
        case "int" | "float":
            return Input(*head, "number", *tail)
        case str(scalar) if scalar in _TEXT_EXAMPLES:
            return Input(*head, "text", *tail, example=_TEXT_EXAMPLES[scalar])
    return Input(*head, "json", *tail, example=to_text(_example(shape, types)))


class HandlerForm:
    """The inputs for one handler's parameters. A required class gets an input for each field."""

    def __init__(self, function: Function, types: s.Types) -> None:
        self._parameters = [p for p in function.parameters if p.kind in ("positional", "*args")]
        self._records: dict[str, s.Record] = {}
        self.inputs: dict[str, Input] = {}
        for parameter in self._parameters:
            self.inputs |= {each.name: each for each in self._inputs_of(parameter, types)}

    def _inputs_of(self, parameter: Parameter, types: s.Types) -> Iterator[Input]:
        name, shape = f"arg.{parameter.name}", parameter.shape
        record = types.get(shape.name) if isinstance(shape, s.Named) else None
        if parameter.kind == "*args":
            listed = Parameter(parameter.name, s.ListOf(shape), s.Constant([]))
            yield _input(name, parameter.name, listed, types)
        elif (
            isinstance(record, s.Record)
            and parameter.required
            and not record.array
            and len(self.inputs) + len(record.fields) <= _MAX_INPUTS
        ):
            self._records[name] = record
            for field in record.fields:
                yield _input(f"{name}.{field.name}", f"{parameter.name}.{field.name}", field, types)
        else:
            yield _input(name, parameter.name, parameter, types)

    def _read(self, name: str, values: forms.Values) -> Raw | None:
        if (record := self._records.get(name)) is None:
            return self.inputs[name].read(values)
        given = {f.name: self.inputs[f"{name}.{f.name}"].read(values) for f in record.fields}
        fields = {key: value for key, value in given.items() if value is not None}
        return Raw(to_text(dict([record.tag] if record.tag else []) | fields))

    def arguments(self, values: forms.Values) -> list[Raw]:
        """Return the arguments that a submitted form stands for."""
        given = [(p, self._read(f"arg.{p.name}", values)) for p in self._parameters]
        while given and given[-1][1] is None:
            given.pop()
        arguments: list[Raw] = []
        for parameter, value in given:
            if value is None:
                if not isinstance(parameter.default, s.Constant):
                    raise UsageError(
                        f"{parameter.name} is empty. Give it, as a later one is given."
                    )
                value = Raw(to_text(parameter.default.value))
            if parameter.kind != "*args":
                arguments.append(value)
            elif bytes(value).startswith(b"["):
                arguments += msgspec.json.decode(value, type=list[Raw])
            else:
                raise UsageError(f"{parameter.name} takes a list. Put the values in [ and ].")
        return arguments
