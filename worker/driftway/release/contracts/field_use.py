"""Decide whether any code in a workflow's project seems to use a field."""

import ast

from driftway.definition import Definition
from driftway.definition.revision import project_modules
from driftway.definition.sources import Source
from driftway.release.contracts.comparison import reachable

_WHOLE_OBJECT_NAMES = (
    "asdict",
    "astuple",
    "vars",
    "__dict__",
    "model_dump",
    "model_dump_json",
    "to_builtins",
    "repr",
)


class FieldUse:
    """The names that a workflow's project mentions, in its activities and helpers too."""

    def __init__(self, definition: Definition) -> None:
        self._names: set[object] = set()
        for module in project_modules(definition.covered, definition.project):
            for node in ast.walk(ast.parse(Source.of(module).text)):
                match node:
                    case ast.Attribute(attr=name) | ast.Name(name, ast.Load()):
                        self._names.add(name)
                    case ast.Constant(value):
                        self._names.add(value)
                    case ast.MatchClass(patterns=positional, kwd_attrs=names):
                        self._names.update(names, ["astuple"] if positional else ())
        contract = definition.contract
        answering = (contract.body, *contract.updates.values(), *contract.queries.values())
        self._returned = reachable((found.result for found in answering if found), contract.types)

    def is_unused(self, type: str, field: str) -> bool:
        """Return whether no code names the field, dumps whole objects or returns its class."""
        return type not in self._returned and self._names.isdisjoint({field, *_WHOLE_OBJECT_NAMES})
