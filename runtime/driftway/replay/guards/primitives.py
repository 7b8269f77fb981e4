"""Stops a run from using an asyncio lock, event or queue that it did not create.

If runs shared one, a run could be woken by something that is not in its history.
"""

import asyncio
import functools
from typing import Any, Final

from driftway.definition.live_objects import is_a
from driftway.definition.shared_state import OWN_PRIMITIVE, PRIMITIVES
from driftway.replay.guards.callers import checked, forbid, guarded_loop
from driftway.replay.loop.event_loop import Loop
from driftway.replay.patching import Function, wrap_method

_OWNER: Final = "_driftway_workflow_id"
_METHODS: Final = (
    "acquire",
    "locked",
    "wait",
    "set",
    "clear",
    "is_set",
    "put_nowait",
    "get_nowait",
)


def _check_owner(loop: Loop, primitive: object, *_: object) -> None:
    if vars(primitive).get(_OWNER) != loop.state.started.workflow_id:
        forbid(
            loop,
            f"Workflow code cannot use an asyncio.{type(primitive).__name__} that was made outside "
            f"the run, because other runs share it. {OWN_PRIMITIVE}.",
        )


def _record_owner(real: Function) -> Function:
    def init(self: object, *args: Any, **keywords: Any) -> None:
        real(self, *args, **keywords)
        if loop := guarded_loop():
            vars(self)[_OWNER] = loop.state.started.workflow_id

    return init


def guard_waits() -> None:
    """Check the owner only when a task has to wait, so that uncontended use costs nothing."""
    for cls in PRIMITIVES:
        wrap_method(cls, "__init__", _record_owner)
        wrap_method(cls, "_get_loop", functools.partial(checked, check=_check_owner))


def guard_if_primitive(value: Any) -> None:
    """Check every use of a primitive that a module or class holds, even an uncontended one."""
    if not is_a(value, asyncio.mixins._LoopBoundMixin):
        return
    for name in _METHODS:
        if method := getattr(value, name, None):
            guarded = checked(method, lambda loop, *_: _check_owner(loop, value))
            setattr(value, name, functools.wraps(method)(guarded))
