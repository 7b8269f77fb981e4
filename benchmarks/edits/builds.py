"""Loading one version of an application, and restating a script in another version's terms."""

import dataclasses
import enum
import importlib.util
import inspect
import sys
import tempfile
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType

import pydantic
from pydantic_core import to_jsonable_python

from benchmarks.edits.scenarios import Move, Script
from driftway.definition import App
from driftway.worker.worker import app_of


def load(name: str, source: str, folder: Path) -> ModuleType:
    """Import the source from a checkout of its own, under the name that every version has."""
    file = Path(tempfile.mkdtemp(dir=folder), f"{name}.py")
    file.write_text(source)
    spec = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(source, file, "exec"), vars(module))
    return module


@dataclasses.dataclass(frozen=True)
class Translation:
    """Restates what a sender meant under the old build, as a sender for the new build would say it.

    Meaning goes by name: of a parameter, a field or an enum member. A value that the sender left
    out means the old default. `renames` lists the names that the edit's author changed,
    with a parameter written as `function(parameter)`.
    """

    old: ModuleType
    new: ModuleType
    renames: Mapping[str, str]

    def script(self, script: Script) -> Script:
        old, new, workflow = app_of([self.old]), app_of([self.new]), script[0].name
        return tuple(self._move(move, workflow, old, new) for move in script)

    def _move(self, move: Move, workflow: str, old: App, new: App) -> Move:
        if move.kind in ("wait", "cancel"):
            return move
        before = _receiver(old, workflow, move, {})
        if (after := _receiver(new, workflow, move, self.renames)) is None:
            return move
        hints = typing.get_type_hints(before[1])
        if move.kind == "complete":
            return dataclasses.replace(move, args=(self._meant(move.args[0], hints["return"]),))
        bound = inspect.signature(before[1]).bind(None, *move.args)
        bound.apply_defaults()
        meant = {
            self.renames.get(f"{before[1].__name__}({name})", name): self._meant(value, hints[name])
            for name, value in list(bound.arguments.items())[1:]
        }
        args = []
        for name, parameter in list(inspect.signature(after[1]).parameters.items())[1:]:
            if name in meant:
                args.append(meant[name])
            elif parameter.default is not parameter.empty:
                args.append(to_jsonable_python(parameter.default))
        return dataclasses.replace(move, name=after[0], args=tuple(args))

    def _meant(self, sent: object, annotation: object) -> object:
        return self._json(pydantic.TypeAdapter(annotation).validate_python(sent))

    def _json(self, value: object) -> object:
        name = self.renames.get
        if isinstance(value, enum.Enum):
            kind = type(value).__name__
            return getattr(self.new, name(kind, kind))[name(value.name, value.name)].value
        if dataclasses.is_dataclass(value) or isinstance(value, pydantic.BaseModel):
            return {name(key, key): self._json(item) for key, item in vars(value).items()}
        return [self._json(item) for item in value] if isinstance(value, list) else value


def _receiver(
    app: App, workflow: str, move: Move, renames: Mapping[str, str]
) -> tuple[str, Callable[..., object]] | None:
    """Return the name and the function that take this move, or None if the build has none."""
    name = renames.get(move.name, move.name)
    interface = app.workflows[renames.get(workflow, workflow)].interface
    if move.kind == "start":
        return name, interface.body
    is_activity = move.kind == "complete"
    found = app.activities.get(name) if is_activity else interface.handlers.get((move.kind, name))
    return None if found is None else (name, found.fn)
