"""Tools that replace library functions for workflow code, and update references to them."""

import asyncio
import ctypes
import functools
import gc
import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MethodType, ModuleType
from typing import Any, Final

from driftway.definition.live_objects import attributes, is_a
from driftway.replay.loop.event_loop import Loop

Function = Callable[..., Any]

_IMMUTABLE_TYPE: Final = 1 << 8
_running = asyncio._get_running_loop

_replaced: list[object] = []
"""Never freed: the interpreter's caches point at a type's methods without owning them."""
_replacements: dict[int, Function] = {}
"""Keyed by the id of the original function."""
_class_replacements: dict[str, tuple[type, Function]] = {}


def register_replacement(real: object, replacement: Function) -> None:
    """Have `rebind` replace the references to `real` that modules already hold."""
    _replaced.append(real)
    _replacements[id(real)] = replacement


def set_method(cls: type, name: str, method: object) -> None:
    """`setattr`, also for a class written in C. Not for special methods, which have C slots."""
    _replaced.append(vars(cls).get(name))
    if not cls.__flags__ & _IMMUTABLE_TYPE:
        setattr(cls, name, method)
        return
    # As the C API prescribes: write to the type's dictionary, then invalidate its caches.
    (namespace,) = gc.get_referents(vars(cls))
    namespace[name] = method
    modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
    modified(cls)


def wrap_method(cls: type, name: str, wrap: Callable[[Function], Function]) -> None:
    method = getattr(cls, name)
    set_method(cls, name, functools.wraps(method)(wrap(method)))


class _ModuleRef:
    """The `self` of a replacement, which lets it be pickled and copied like the original."""

    def __init__(self, module: ModuleType) -> None:
        self.name = module.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.name,)


def make_replacement(module: ModuleType, name: str, substitute: Function) -> Function:
    """Return a function that calls `substitute` in workflow code, and the original elsewhere."""
    real = vars(module)[name]

    def call(_: _ModuleRef, /, *args: Any, **keywords: Any) -> Any:
        return (substitute if type(_running()) is Loop else real)(*args, **keywords)

    call.__name__ = call.__qualname__ = name
    # Already bound, so that like a built-in function it takes no `self` as a class attribute.
    replacement = MethodType(call, _ModuleRef(module))
    register_replacement(real, replacement)
    return replacement


def patch_module(module: ModuleType, functions: Mapping[str, Function]) -> None:
    """Make `module.name` return the given function in workflow code.

    All other code still gets the real object, which tools such as time-machine patch in C.
    """
    namespace = vars(module)

    def attribute(name: str, substitute: Function) -> property:
        real = namespace[name]
        return property(
            lambda _: substitute if type(_running()) is Loop else namespace[name],
            # freezegun ends by putting back a reference that `rebind` has replaced.
            lambda _, value: namespace.__setitem__(name, real if value is substitute else value),
            lambda _: namespace.__delitem__(name),
        )

    members = {
        name: attribute(name, make_replacement(module, name, substitute))
        for name, substitute in functions.items()
    }
    # Python 3.14 reads a module's dictionary directly unless its class has a lookup of its own.
    lookup = {
        "__getattribute__": object.__getattribute__,
        "__getattr__": ModuleType.__getattribute__,
    }
    module.__class__ = type("module", (type(module),), members | lookup)


def patch_class_method(cls: type, name: str, substitute: Function) -> None:
    """Replace a class method in workflow code.

    `substitute` is called with the original method, the class and the arguments.
    """
    bind = vars(cls)[name].__get__

    def call(owner: type, /, *args: Any, **keywords: Any) -> Any:
        return substitute(bind(None, owner), owner, *args, **keywords)

    class Method:
        def __get__(self, instance: object, owner: type) -> object:
            return MethodType(call, owner) if type(_running()) is Loop else bind(None, owner)

    call.__name__ = call.__qualname__ = name
    _class_replacements[name] = cls, call
    set_method(cls, name, Method())


def _replacement_for(value: Any) -> Function | None:
    kind = type(value)
    if kind is functools.partial:
        inner = _replacement_for(value.func)
        return inner and functools.partial(inner, *value.args, **value.keywords)
    if kind is staticmethod:
        return _replacement_for(value.__func__)
    if kind is BuiltinFunctionType and value.__name__ in _class_replacements:
        cls, call = _class_replacements[value.__name__]
        if is_a(value.__self__, type) and issubclass(value.__self__, cls):
            return MethodType(call, value.__self__)
    return (
        _replacements.get(id(value)) if kind is BuiltinFunctionType or kind is MethodType else None
    )


def rebind(holder: object, module: str) -> Iterator[object]:
    """Replace the references that a module took at import, as by `from time import time`.

    Covers its globals, its classes, its objects' attributes, and its functions' defaults and
    closures. Yields the classes and objects that it visits.
    """
    is_class = is_a(holder, type)
    namespace: Any = vars(holder) if is_class else attributes(holder)
    for name, value in list(namespace.items()):
        kind = type(value)
        if kind is FunctionType:
            _rebind_function(value)
        elif found := _replacement_for(value):
            if is_class:
                set_method(holder, name, found)  # type: ignore[arg-type]
            else:
                namespace[name] = found
        elif kind is classmethod or kind is staticmethod:
            if type(value.__func__) is FunctionType:
                _rebind_function(value.__func__)
        elif (
            vars(value).get("__module__") == module if is_a(value, type) else _has_plain_dict(kind)
        ):
            yield value
            if is_a(holder, ModuleType):
                yield from rebind(value, module)


def _has_plain_dict(kind: type) -> bool:
    """Whether an instance's `__dict__` is its own. A lazy proxy's may connect, or raise."""
    if kind.__flags__ & _IMMUTABLE_TYPE:
        return False
    for base in kind.__mro__:
        if (found := vars(base).get("__dict__")) is not None:
            return type(found) is GetSetDescriptorType and not base.__flags__ & _IMMUTABLE_TYPE
    return False


def _rebind_function(function: FunctionType) -> None:
    if (defaults := function.__defaults__) and any(map(_replacement_for, defaults)):
        function.__defaults__ = tuple(_replacement_for(value) or value for value in defaults)
    if keywords := function.__kwdefaults__:
        keywords |= {key: found for key in keywords if (found := _replacement_for(keywords[key]))}
    if not str(function.__globals__.get("__name__")).startswith("driftway."):
        for cell in function.__closure__ or ():  # A dataclass keeps its default factories here.
            with suppress(ValueError):  # Not assigned yet.
                if found := _replacement_for(cell.cell_contents):
                    cell.cell_contents = found


def rebind_models(classes: list[Any]) -> None:
    """Replace pydantic's default factories, which its compiled validators hold."""
    models = [cls for cls in classes if "__pydantic_fields__" in vars(cls)]
    stale = False
    for model in models:
        for field in vars(model)["__pydantic_fields__"].values():
            if found := _replacement_for(field.default_factory):
                field.default_factory, stale = found, True
    if not stale:
        return
    # A model's schema contains those of the models in its fields, which must be rebuilt first.
    nodes = {model: _schemas_in(vars(model).get("__pydantic_core_schema__")) for model in models}
    for model in sorted(models, key=lambda model: len(nodes[model])):
        factories = (node.get("default_factory") for node in nodes[model])
        if hasattr(model, "model_rebuild") and any(map(_replacement_for, factories)):
            model.model_rebuild(force=True, raise_errors=False)


def _schemas_in(schema: object) -> list[dict[str, Any]]:
    found: dict[int, Any] = {}
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if type(node) in (dict, list, tuple) and id(node) not in found:
            found[id(node)] = node
            pending += node.values() if type(node) is dict else node
    return [node for node in found.values() if type(node) is dict]
