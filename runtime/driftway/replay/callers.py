"""Deciding whether a call comes from workflow code, and blocking the run if it is forbidden."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, Final, NoReturn

from driftway.definition.sources import OPT_OUT, Source
from driftway.model.errors import DriftwayError
from driftway.replay.discard import stop_code
from driftway.replay.effects import SIDE_EFFECT
from driftway.replay.faults import is_users, stack_in_turn
from driftway.replay.loop import Loop
from driftway.replay.patching import Function

# What these do has no bearing on what the code decides: they load code and fixed tables, write
# logs, or belong to a debugger or to the finalizer of some other object.
_TRUSTED: Final = tuple(
    f"{module}."
    for module in (
        *("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"),
        *("importlib_metadata", "pkgutil", "encodings", "driftway.definition"),
        *("zoneinfo", "pytz", "dateutil.tz", "dateutil.zoneinfo", "mimetypes", "sysconfig"),
        *("gettext", "locale", "babel.core", "babel.localedata", "pycountry"),
        *("logging", "structlog", "loguru", "warnings", "_py_warnings", "traceback", "linecache"),
        *("bdb", "pdb", "_pydevd_bundle", "coverage", "weakref"),
    )
)
_FINALIZERS: Final = ("__del__", "_asyncgen_finalizer_hook")

# Their decorators wrap the user's functions, so the trust does not extend to the user's code.
_TELEMETRY: Final = tuple(
    f"{module}."
    for module in (
        *("opentelemetry", "prometheus_client", "sentry_sdk", "logfire"),
        *("ddtrace", "datadog", "statsd", "newrelic", "elasticapm"),
    )
)


class ForbiddenCallError(DriftwayError):
    """Workflow code did something that a replay could not repeat. The run blocks."""


def guarded_loop() -> Loop | None:
    """The run's loop, if the running code is workflow code that must be deterministic."""
    loop = asyncio._get_running_loop()
    if type(loop) is not Loop or loop.runtime.journal.reader is SIDE_EFFECT:
        return None
    in_library = in_call = True
    for frame, line in stack_in_turn():
        module, code = f"{frame.f_globals.get('__name__')}.", frame.f_code
        if in_call and (
            module.startswith(_TRUSTED)
            or code.co_name in _FINALIZERS
            or (in_library and module.startswith(_TELEMETRY))
        ):
            return None
        if in_library and is_users(frame, loop.runtime.definition):
            if line in Source.of(frame.f_globals, code).opted_out:
                return None
            in_library = False
        # What awaits a coroutine, such as a logging decorator, does not vouch for its calls.
        in_call = in_call and not code.co_flags & inspect.CO_COROUTINE
        if not (in_call or in_library):
            break
    return loop


def forbid(loop: Loop, message: str) -> NoReturn:
    if loop.halted:
        stop_code(loop)
    error = ForbiddenCallError(message)
    # A query's error is its caller's, and says nothing about the run.
    raise error if loop.runtime.querying else loop.runtime.fail(error)


def forbid_io(loop: Loop, what: str, call: str) -> NoReturn:
    forbid(
        loop,
        f"Workflow code cannot {what} ({call}), because every replay would do it again. "
        "Move that work into an activity.",
    )


def forbid_reading(loop: Loop, what: str, call: str) -> None:
    """Block a read that has no effect of its own, but whose answer a replay would not get."""
    run = loop.runtime
    born_with = run.main and run.started.workflow_definition_fingerprint
    if run.journal.replaying and born_with == run.definition.fingerprint:
        return  # This code committed the turn, so nothing is gained by refusing it afterwards.
    forbid(
        loop,
        f"Workflow code cannot {what} ({call}), because a replay could get another answer. "
        f"Make the call in side_effect() or an activity, or end the line with `{OPT_OUT}` "
        "if the answer cannot affect the run.",
    )


def checked(real: Function, check: Callable[..., object]) -> Function:
    """`real`, except that workflow code first calls `check` with its loop and the arguments."""
    # Bound here, because a file may be read while the interpreter clears this module.
    running, ours = asyncio._get_running_loop, Loop

    def call(*args: Any, **keywords: Any) -> Any:
        if type(running()) is ours and (loop := guarded_loop()):
            check(loop, *args)
        return real(*args, **keywords)

    return call
