"""Find the changed defaults that an activity's own code leaves to fill in its result."""

import ast
import inspect
from collections.abc import Callable
from typing import Any

from driftway.model.payloads import shapes as s
from driftway.model.payloads.fitting import Fitter
from driftway.release.contracts.comparison import Comparison, source_of


class ResultDefaults:
    """Rewrites an activity's stored results to what this build's activity would have returned."""

    def __init__(self, comparison: Comparison, fn: Callable[..., object]) -> None:
        self._shape = comparison.old.result
        self._old = Fitter(comparison.old_types)
        self._changed: dict[tuple[str, str], tuple[Any, Any]] = {}
        for name, before in comparison.old_types.items():
            after = comparison.new_types.get(name)
            if not (isinstance(before, s.Record) and isinstance(after, s.Record)):
                continue
            defaults = {field.name: field.default for field in before.fields}
            for position, field in enumerate(after.fields):
                match defaults.get(field.name), field.default:
                    case s.Constant(was), s.Constant(now) if was != now:
                        if _leaves_out(fn, name, position, field.attribute or field.name):
                            self._changed[name, field.name] = was, now

    def rewrite(self, data: Any, fields: set[str]) -> Any:
        """Return parsed JSON with new defaults in place of old, and add their names to `fields`."""
        return self._rewrite(self._shape, data, fields) if self._changed else data

    def _rewrite(self, shape: s.Shape, data: Any, fields: set[str]) -> Any:
        match self._old.member(shape, data, True), data:
            case s.ListOf(item), list():
                return [self._rewrite(item, part, fields) for part in data]
            case s.TupleOf(items), list():
                return [self._rewrite(*pair, fields) for pair in zip(items, data, strict=False)]
            case s.DictOf(_, value), dict():
                return {key: self._rewrite(value, part, fields) for key, part in data.items()}
            case s.Named(name), dict() if isinstance(record := self._old.types[name], s.Record):
                data = dict(data)
                for field in (field for field in record.fields if field.name in data):
                    change = self._changed.get((name, field.name))
                    if change and data[field.name] == change[0]:
                        data[field.name] = change[1]
                        fields.add(f"{name}.{field.name}")
                    else:
                        data[field.name] = self._rewrite(field.shape, data[field.name], fields)
        return data


def _leaves_out(fn: Callable[..., object], type: str, position: int, field: str) -> bool:
    """Whether the activity, or else a helper in its module, makes the class without the field."""
    for scope in (fn, inspect.getmodule(fn)):
        calls = [
            node
            for root in source_of(scope)
            for node in ast.walk(root)
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == type
        ]
        if calls:
            return not all(_may_pass(call, position, field) for call in calls)
    return False


def _may_pass(call: ast.Call, position: int, field: str) -> bool:
    return (
        len(call.args) > position
        or any(isinstance(argument, ast.Starred) for argument in call.args)
        or any(keyword.arg in (field, None) for keyword in call.keywords)
    )
