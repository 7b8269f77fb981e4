"""Making the instance of a workflow class for one run."""

from typing import Any

from driftway.definition import Definition


def instantiate(definition: Definition) -> Any:
    """Call the class, with the run's copies of its mutable attributes in place for `__init__`."""
    cls = definition.cls
    if definition.mutable_attributes is None:
        return cls()
    instance: Any = cls.__new__(cls)
    vars(instance).update(definition.mutable_attributes.copy_for_run(cls))
    instance.__init__()
    return instance
