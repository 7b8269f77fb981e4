"""Replaces the parts of pydantic-ai that read the machine's state during an agent run."""

import functools
import random
import sys
import time
from typing import Self
from uuid import UUID

import pydantic_ai
from pydantic_ai._uuid import uuid7
from pydantic_ai.capabilities import LocalWorkspace
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.wrapper import WrapperModel

from driftway.replay.guards.callers import guarded_loop, unguarded
from driftway.replay.patching import Function, wrap_method


def install() -> None:
    pydantic_ai.BANNER_ENABLED = False  # Each run would read the environment to decide on it.
    for name, module in list(sys.modules.items()):
        if name.startswith("pydantic_ai") and vars(module).get("uuid7") is uuid7:
            vars(module)["uuid7"] = _repeatable_uuid7
    # Building a local workspace reads the environment, but only activities use what it read.
    wrap_method(LocalWorkspace, "get_workspace", _without_guards)


def _without_guards(real: Function) -> Function:
    return lambda *args, **keywords: unguarded(lambda: real(*args, **keywords))


def _repeatable_uuid7() -> UUID:
    """The library's own uses secret random bytes, and a counter that all runs would share."""
    if guarded_loop() is None:
        return uuid7()
    # The guards give these calls the turn's time and a generator that is seeded for the run.
    milliseconds, head, tail = int(time.time() * 1000), *map(random.getrandbits, (12, 62))
    return UUID(int=milliseconds << 80 | 7 << 76 | head << 64 | 0b10 << 62 | tail)


class _NeverConnected(WrapperModel):
    """A model that workflow code asks only for its name and profile, so all runs can share it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None


@functools.lru_cache(maxsize=256)
def model_for_workflow(name: str) -> Model:
    """Build a model from a name such as `openai:gpt-5`, which reads keys and certificates."""
    return unguarded(lambda: _NeverConnected(infer_model(name)))
