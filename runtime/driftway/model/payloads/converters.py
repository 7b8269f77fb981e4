"""The registry of converters, which users provide for types that have no JSON form."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec.inspect
from msgspec import Struct

from driftway.model.errors import DefinitionError

T = TypeVar("T")
S = TypeVar("S")


class Converter(Struct, frozen=True):
    stored_as: Any
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


_registered: dict[type, Converter] = {}


def register_converter(
    cls: type[T], stored_as: type[S], *, encode: Callable[[T], S], decode: Callable[[S], T]
) -> None:
    """Store values of `cls`, and of its subclasses, as the type `stored_as`.

    Call it at the top level of a module that both workers and clients import. `encode` must give
    the same result for the same value in every process. A later call for the same class replaces
    this one.

    ```python
    register_converter(Path, str, encode=str, decode=Path)
    ```
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise DefinitionError(
            "register_converter takes a class and two functions, as in "
            "register_converter(Path, str, encode=str, decode=Path)."
        )
    if cls is object or not isinstance(msgspec.inspect.type_info(cls), msgspec.inspect.CustomType):
        raise DefinitionError(
            f"{cls.__name__} has a JSON form already, so its converter would never be used. "
            "Remove the register_converter call."
        )
    if hasattr(cls, "__pydantic_core_schema__") or issubclass(cls, (dict, list, tuple, set)):
        raise DefinitionError(
            f"{cls.__name__} is always stored as its base class is, so it cannot have a "
            "converter. Annotate the base class, or wrap the value in a class of your own."
        )
    if stored_as is cls:
        raise DefinitionError(f"{cls.__name__} cannot be stored as itself. Use str or bytes.")
    _registered[cls] = Converter(stored_as, encode, decode)


def converter_for(cls: Any) -> Converter | None:
    """Return the converter of the class or of its nearest base class that has one."""
    if _registered:
        for base in getattr(cls, "__mro__", ()):
            if base in _registered:
                return _registered[base]
    return None
