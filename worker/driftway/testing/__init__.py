"""Testing workflows: on the real engine with time skipped, or against exported histories."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from driftway.testing.environment import WorkflowEnvironment
    from driftway.testing.replaying import replay

__all__ = ["WorkflowEnvironment", "replay"]

_MODULES = {"WorkflowEnvironment": "environment", "replay": "replaying"}


def __getattr__(name: str) -> object:
    # On first use, since pytest imports this package in every project, for its plugin.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
