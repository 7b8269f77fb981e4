"""One function of this build, beside the same function in an older contract."""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from driftway.model.contracts import Contract, Function
from driftway.model.payloads import shapes as s
from driftway.model.payloads.serializer import decode_shown
from driftway.model.payloads.shape_reader import ShapeReader
from driftway.model.payloads.upcasting import Upcaster
from driftway.release.contracts.examples import Examples, TolerantFitter
from driftway.release.contracts.meaning import Change, Meanings

_ENGINE_CALLS = ("info", "now", "current_activity")


class Comparison:
    """Compares payloads for a function whose contract has changed.

    `reader` has read the new function's types. `code` is the source of whatever uses its payloads.
    """

    def __init__(
        self,
        name: str,
        contract: Contract,
        old: Function,
        new: Function,
        reader: ShapeReader,
        code: Iterable[ast.AST],
    ) -> None:
        self.name, self.old, self.new = name, old, new
        self.old_types, self.new_types = contract.types, reader.types
        self._reader = reader
        self._upcaster = Upcaster(reader)
        self._code = code

    def arguments(self, args: Raw, keywords: Raw | None = None) -> list[Change]:
        named = decode_shown(keywords) if keywords else {}
        return list(
            self._meanings().of_call(self.name, self.old, self.new, decode_shown(args), named)
        )

    def result(self, data: Raw) -> list[Change]:
        what, old, new = f"The result of {self.name}", self.old.result, self.new.result
        return list(self._meanings().of_value(what, old, new, decode_shown(data)))

    def progress(self, data: Raw) -> list[Change]:
        what, old, new = f"The progress of {self.name}", self.old.progress, self.new.progress
        return list(self._meanings().of_value(what, old or "any", new or "any", decode_shown(data)))

    @cached_property
    def future_arguments(self) -> list[Change]:
        """What would go wrong with the calls that the old contract allows."""
        changes: list[Change] = []
        for args in Examples(self.old_types).calls(self.old):
            takers = [self.new.at(position) for position in range(len(args))]
            current = [
                self._upcaster.parsed(taker.shape, value) if taker else value
                for taker, value in zip(takers, args, strict=True)
            ]
            if reason := self.new.misfit(TolerantFitter(self.new_types), current):
                cure = (
                    "Keep accepting the old form: give a new parameter or field a default, or "
                    "convert the old JSON with @upcast."
                )
                changes.append(Change(f"{self.name} would refuse it, because {reason}.", cure))
            else:
                changes += self._meanings().of_call(self.name, self.old, self.new, args, {})
        return _distinct(changes)

    @cached_property
    def future_results(self) -> list[Change]:
        """What would go wrong with the results that the old contract allows."""
        changes: list[Change] = []
        what, old, new = f"The result of {self.name}", self.old.result, self.new.result
        for data in Examples(self.old_types).values(old):
            current = self._upcaster.parsed(new, data)
            if reason := TolerantFitter(self.new_types).misfit(new, current):
                cure = "Give a new field a default, or convert the old JSON with @upcast."
                changes.append(Change(f"{what}{reason}.", cure))
            else:
                changes += self._meanings().of_value(what, old, new, data)
        return _distinct(changes)

    def _meanings(self) -> Meanings:
        return Meanings(
            self.old_types,
            self.new_types,
            self._upcaster,
            lambda name: name in self._fields_read,
            self._converts,
        )

    @cached_property
    def _fields_read(self) -> frozenset[str]:
        """The names that the code reads, other than fields that some class has kept."""
        kept = {
            field.name
            for name, record in self.new_types.items()
            if isinstance(record, s.Record)
            and isinstance(before := self.old_types.get(name), s.Record)
            for field in record.fields
            if any(field.name == other.name for other in before.fields)
        }
        return frozenset(name for root in self._code for name in _names_read(root)) - kept

    def _converts(self, type: str, key: str) -> bool:
        """Whether a pydantic model has a "before" validator, and its source names the key."""
        record = self.new_types[type]
        if not (isinstance(record, s.Record) and record.pydantic and record.custom):
            return False
        nodes = (node for root in source_of(self._reader.classes[type]) for node in ast.walk(root))
        return any(isinstance(node, ast.Constant) and node.value == key for node in nodes)


def reads_alike(old: Function, old_types: s.Types, new: Function, new_types: s.Types) -> bool:
    """Return whether a function is unchanged, or has only gained things that are optional.

    That is the usual edit, and it needs no look at any run's data.
    """
    added = new.parameters[len(old.parameters) :]
    if replace(new, parameters=new.parameters[: len(old.parameters)]) != old or any(
        parameter.required for parameter in added
    ):
        return False
    shapes = [old.result, old.progress, *(parameter.shape for parameter in old.parameters)]
    parts = list(_parts(shapes, old_types))
    # A new field or member can change which member of a union fits best.
    rivals = [
        member
        for part in parts
        if isinstance(part, s.OneOf) and sum(member != "none" for member in part.members) > 1
        for member in part.members
    ]
    in_unions = reachable(rivals, old_types)
    return all(
        old_types[name] == new_types.get(name)
        or (name not in in_unions and _is_extended(old_types[name], new_types.get(name)))
        for name in reachable(shapes, old_types)
    )


def _is_extended(old: s.NamedType, new: s.NamedType | None) -> bool:
    if isinstance(old, s.Enumeration) and isinstance(new, s.Enumeration):
        kept = {name: new.members.get(name) for name in old.members}
        return not old.flags and replace(new, members=kept) == old
    if isinstance(old, s.Record) and isinstance(new, s.Record):
        kept_fields, added = new.fields[: len(old.fields)], new.fields[len(old.fields) :]
        optional = all(field.default is not None for field in added)
        return optional and old.unknown_fields != "keep" and replace(new, fields=kept_fields) == old
    return False


def reachable(shapes: Iterable[s.Shape | None], types: s.Types) -> set[str]:
    """Return the names of the types that these shapes lead to."""
    return {part.name for part in _parts(shapes, types) if isinstance(part, s.Named)}


def _parts(shapes: Iterable[s.Shape | None], types: s.Types) -> Iterator[s.Shape | None]:
    pending, seen = list(shapes), set()
    while pending:
        yield (part := pending.pop())
        match part:
            case s.Named(name) if name not in seen:
                seen.add(name)
                if isinstance(named := types[name], s.Record):
                    pending += [field.shape for field in named.fields]
                elif isinstance(named, s.Alias):
                    pending.append(named.shape)
            case s.OneOf(parts) | s.TupleOf(parts):
                pending += parts
            case s.ListOf(item):
                pending.append(item)
            case s.DictOf(key, value):
                pending += [key, value]


def source_of(defined: Any) -> list[ast.AST]:
    """Return the parsed source of a function or a class, or nothing if it has none."""
    with suppress(OSError, TypeError, SyntaxError):
        return [ast.parse(textwrap.dedent(inspect.getsource(defined)))]
    return []


def _names_read(root: ast.AST) -> Iterator[str]:
    """Yield each name that the code reads from some value, as an attribute or as a key."""
    called = {node.func for node in ast.walk(root) if isinstance(node, ast.Call)}
    for node in ast.walk(root):
        match node:
            case ast.Attribute(ast.Name("self")):
                pass
            case ast.Attribute(ast.Call(ast.Name(function))) if function in _ENGINE_CALLS:
                pass
            case ast.Attribute(_, name, ast.Load()) if node not in called:
                yield name
            case (
                ast.Subscript(_, ast.Constant(str(name)), ast.Load())
                | ast.Call(ast.Attribute(attr="get"), [ast.Constant(str(name)), *_])
                | ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_])
            ):
                yield name


def _distinct(changes: list[Change]) -> list[Change]:
    return list({change.cause: change for change in reversed(changes)}.values())[::-1]
