"""The registry of upcasts, which turn JSON that older code stored into a type's current shape."""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

from driftway.model.errors import DefinitionError
from driftway.model.payloads.decoders import is_record
from driftway.model.payloads.pydantic_models import is_model

Upcast = Callable[[Any], Any]
F = TypeVar("F", bound=Upcast)

UPCASTS: dict[type, list[Upcast]] = {}
"""The upcasts of each class, in the order in which they were declared."""


def upcast(cls: type) -> Callable[[F], F]:
    """Declare a function that turns the stored JSON of `cls` into its current shape.

    It runs before every decode of the class, at any depth, so it must return JSON that is already
    current unchanged. Several upcasts of one class run in the order in which they are declared.
    Declare it beside the class, so that workers and clients both import it.

    ```python
    @upcast(Offer)
    def rename_discount(stored: dict) -> dict:
        if "discount" in stored:
            stored["percent"] = stored.pop("discount")
        return stored
    ```
    """
    if not (is_model(cls) or _is_class_with_members(cls)):
        raise DefinitionError(
            f"{getattr(cls, '__name__', repr(cls))} cannot have an upcast. Write @upcast(Type), "
            "with a dataclass, struct, pydantic model, TypedDict, NamedTuple or enum."
        )

    def register(fn: F) -> F:
        UPCASTS.setdefault(cls, []).append(fn)
        return fn

    return register


def _is_class_with_members(cls: object) -> bool:
    return isinstance(cls, type) and (issubclass(cls, enum.Enum) or is_record(cls))
