"""Making the instance of a workflow class for one run."""

from typing import Any

from driftway.definition import Definition
from driftway.definition.class_attributes import copy_attributes


def instantiate(definition: Definition) -> Any:
    """Call the class, with the run's copies of its mutable attributes in place for `__init__`."""
    cls = definition.cls
    if not definition.mutable_attributes:
        return cls()
    instance: Any = cls.__new__(cls)
    vars(instance).update(copy_attributes(cls, definition.mutable_attributes))
    instance.__init__()
    return instance
