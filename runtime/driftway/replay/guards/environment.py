"""Stops workflow code from reading the machine's state, which differs between workers."""

import functools
import os
from typing import Final

from driftway.replay.guards.callers import (
    checked,
    forbid_function,
    forbid_reading,
    is_internal_call,
)
from driftway.replay.loop.event_loop import Loop
from driftway.replay.patching import make_replacement, wrap_method

_FILE_QUERIES: Final = ("stat", "lstat", "access", "readlink", "statvfs")
"""These raise no audit event."""
_FILE_WRAPPERS: Final = ("os.", "genericpath.", "posixpath.", "pathlib.", "glob.", "shutil.")


def guard_environment() -> None:
    guard = functools.partial(checked, check=_check_variable)
    for name in ("__getitem__", "__iter__", "__setitem__", "__delitem__"):
        wrap_method(os._Environ, name, guard)
    forbid_function(os, "times", "read the process's clocks")
    for name in _FILE_QUERIES:
        _guard_file_query(name)


def _guard_file_query(name: str) -> None:
    def check(loop: Loop, *_: object) -> None:
        if not is_internal_call(_FILE_WRAPPERS, "driftway"):
            forbid_reading(loop, "look at files", f"os.{name}")

    real = vars(os)[name]
    replacement = vars(os)[name] = make_replacement(os, name, checked(real, check))
    # Callers such as `shutil.copystat` look the function up in these sets.
    for features in (
        os.supports_dir_fd,
        os.supports_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    ):
        if real in features:
            features.add(replacement)


def _check_variable(loop: Loop, environ: object, name: object = None, *_: object) -> None:
    # Python and pydantic look up their own settings, whose values do not reach the caller.
    if not is_internal_call(
        ("os.", "posixpath.", "collections.abc.", "_collections_abc."), "pydantic"
    ):
        call = "os.environ" if name is None else f"os.environ[{name!r}]"
        forbid_reading(loop, "use the environment", call)
