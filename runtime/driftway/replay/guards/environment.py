"""Stops workflow code from reading the machine's state, which differs between workers."""

import functools
import os

from driftway.replay.guards.callers import checked, forbid_reading, is_internal_call
from driftway.replay.loop.event_loop import Loop
from driftway.replay.patching import wrap_method


def guard_environment() -> None:
    guard = functools.partial(checked, check=_check_variable)
    for name in ("__getitem__", "__iter__", "__setitem__", "__delitem__"):
        wrap_method(os._Environ, name, guard)


def _check_variable(loop: Loop, environ: object, name: object = None, *_: object) -> None:
    # Python and pydantic look up their own settings, whose values do not reach the caller.
    if not is_internal_call(
        ("os.", "posixpath.", "collections.abc.", "_collections_abc."), "pydantic"
    ):
        call = "os.environ" if name is None else f"os.environ[{name!r}]"
        forbid_reading(loop, "use the environment", call)
