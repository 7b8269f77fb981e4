"""The revision: a digest of everything that can legitimately change the arguments of a step.

The fingerprint leaves out constants, settings and libraries. The revision includes them, so two
processes with the same revision must make exactly the same calls. A needless change of revision is
harmless: it only makes replay more tolerant.
"""

import base64
import functools
import hashlib
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

from driftway.definition.live_objects import attributes, held_activities, is_a, is_served, methods
from driftway.definition.project import Project
from driftway.definition.resolver import MISSING, Library, Target
from driftway.definition.scanner import Unit
from driftway.definition.sources import Namespace, Source

_LENGTH = 6
_OBJECT_DEPTH = 4
"""How deeply attributes are followed. A client or a registry refers to much of the process."""
_LONGEST_PART = 1 << 16
"""Longer text is hashed. Its escapes would double at each level of a deeply nested value."""
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


def short_digest(text: str, length: int) -> str:
    hashed = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return base64.urlsafe_b64encode(hashed)[:length].decode()


def revision(fingerprint: str, covered: list[Unit], project: Project) -> str:
    sources = (Source.of(module).text for module in project_modules(covered, project))
    parts = {
        fingerprint,
        _installed(),
        *(repr(text) for text in sources),
        *(text for unit in covered for text in _values(unit)),
    }
    return short_digest("\n".join(sorted(short_digest(part, 16) for part in parts)), _LENGTH)


@functools.cache
def _installed() -> str:
    """Return the Python release, and the name and version of every installed package."""
    found = {sys.version}
    for folder in sys.path:
        with suppress(OSError):
            found.update(name for name in os.listdir(folder) if name.endswith("-info"))  # noqa: PTH208
    return " ".join(sorted(found))


def project_modules(covered: list[Unit], project: Project) -> list[Namespace]:
    """Return the modules that hold the code, and every project module that they import.

    The scan does not follow values, so it misses the methods of an object that an activity returns.
    """
    sources = [unit.context.source for unit in covered]
    sources += (
        target.context.source
        for unit in covered
        for reference in unit.references
        for target in reference.targets
        if not isinstance(target, Library) and held_activities(target.value)
    )
    modules = list({id(source): source.namespace for source in sources}.values())
    seen = {id(module) for module in modules}
    for module in modules:
        for value in list(module.values()):
            home = value
            if is_a(value, type) or is_a(value, FunctionType) or is_served(value):
                home = sys.modules.get(value.__module__)
            if is_a(home, ModuleType) and id(namespace := attributes(home)) not in seen:
                seen.add(id(namespace))
                if namespace.get("__file__") and project.owns_loaded(namespace):
                    modules.append(namespace)
    return modules


def _values(unit: Unit) -> Iterator[str]:
    """Describe the outside values that the code reads, which may come from settings."""
    called = {call.func for call in unit.calls}
    for reference in unit.references:
        for target in reference.targets:
            name, value = _read(target, reference.node in called)
            yield f"{name}={describe(value)}"
    if unit.cls is not None:
        written = unit.context.source.syntax.inner[unit.node].bindings
        members = {name: value for name, value in vars(unit.cls).items() if name in written}
        yield describe([members, methods(unit.cls)])


def _read(target: Target, is_called: bool) -> tuple[str, object]:
    """Return the name and value of `a.b.c`, or of the object `a.b` if `c` is being called."""
    value: object
    if isinstance(target, Library):
        name, *path = target.path.split(".")
        value = sys.modules.get(name, MISSING)
        if name in sys.stdlib_module_names or name == "driftway":
            return name, None
    else:
        name, path, value = target.name, list(target.attributes), target.value
    for attribute in path[:-1] if is_called else path:
        try:
            value = getattr(value, attribute)
        except Exception:  # A lazy settings object may raise anything.
            break
    return ".".join((name, *path)), value


def describe(value: Any, depth: int = 0, around: tuple[int, ...] = ()) -> str:
    """Return text that changes when the value does, and is the same in every process."""
    kind = type(value)
    if kind in (str, bytes, float, bool):
        return repr(value)
    opaque = (type, ModuleType, logging.Logger, logging.LoggerAdapter)
    if issubclass(kind, opaque) or is_served(value) or depth > _OBJECT_DEPTH or id(value) in around:
        return kind.__name__

    if held_activities(value):
        # An agent refers to much of its library. Its own settings, such as prompts, are enough.
        depth = max(depth, _OBJECT_DEPTH - 1)

    def inner(part: object, deeper: int = 0) -> str:
        text = describe(part, depth + deeper, (*around, id(value)))
        return text if len(text) < _LONGEST_PART else short_digest(text, 16)

    try:
        if issubclass(kind, Mapping):
            return str([(inner(key), inner(item)) for key, item in value.items()])
        if issubclass(kind, set | frozenset):
            return str(sorted(map(inner, value)))
        if issubclass(kind, list | tuple | deque):
            return ",".join(map(inner, value))
        if kind is FunctionType:
            return inner([value.__defaults__, value.__kwdefaults__], 1)
        if kind is MethodType:
            return inner(value.__self__, 1)
        if state := attributes(value):
            return inner(state, 1)
        return _ADDRESS.sub("", repr(value))
    except Exception:  # A user's `__repr__` or `items` may raise anything.
        return kind.__name__
