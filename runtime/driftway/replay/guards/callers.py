"""Decides whether the guards apply to the calling code, and blocks the run if they do."""

import asyncio
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final, NoReturn, TypeVar

from driftway.definition.sources import OPT_OUT, Source
from driftway.model.errors import DriftwayError
from driftway.replay.commands.side_effects import SIDE_EFFECT
from driftway.replay.loop.event_loop import Loop
from driftway.replay.patching import Function, make_replacement
from driftway.replay.stack import is_user_frame, module_of, stack_in_turn

T = TypeVar("T")

# These modules cannot affect the workflow's decisions: they load code and fixed tables, write
# logs, or belong to a debugger or to the finalizer of an unrelated object.
_TRUSTED: Final = tuple(
    f"{module}."
    for module in (
        *("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"),
        *("importlib_metadata", "pkgutil", "encodings", "driftway.definition"),
        *("zoneinfo", "pytz", "dateutil.tz", "dateutil.zoneinfo", "mimetypes", "sysconfig"),
        *("gettext", "locale", "babel.core", "babel.localedata", "pycountry"),
        *("logging", "structlog", "loguru", "warnings", "_py_warnings", "traceback", "linecache"),
        *("bdb", "pdb", "ipdb", "pudb", "debugpy", "pydevd", "_pydevd_bundle"),
        *("_pydevd_frame_eval", "_pydevd_sys_monitoring", "coverage", "weakref"),
        # Names the nodes of a graph that is built once per process, so only one run would draw.
        "pydantic_graph.id_types",
        # The sandbox of pydantic-ai's code mode. It has a thread, but the run waits for each call.
        "pydantic_ai_harness._monty_exec",
    )
)
_GUARDS: Final = ("driftway.replay.guards.", "driftway.replay.patching.")
_FINALIZERS: Final = ("__del__", "_asyncgen_finalizer_hook")

# Trusted too, but their decorators wrap the user's functions, which stay guarded.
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
    """Return the run's loop if the caller is workflow code that must be deterministic."""
    loop = asyncio._get_running_loop()
    if type(loop) is not Loop or loop.state.read_only is SIDE_EFFECT:
        return None
    # Walking outwards, `in_library` holds until the first frame of the user's code, and `in_call`
    # until the first coroutine.
    in_library = in_call = True
    for frame, line in stack_in_turn():
        module, code = f"{module_of(frame)}.", frame.f_code
        if in_call and (
            module.startswith(_TRUSTED)
            or code.co_name in _FINALIZERS
            or (in_library and module.startswith(_TELEMETRY))
        ):
            return None
        if in_library and is_user_frame(frame, loop.state.definition):
            if line in Source.of(frame.f_globals, code).opted_out:
                return None
            in_library = False
        # Trusted code that awaits a coroutine, such as a logging decorator, does not exempt it.
        # An exit stack only passes a call on, so it is no such coroutine.
        if code.co_flags & inspect.CO_COROUTINE and module != "contextlib.":
            in_call = False
        if not (in_call or in_library):
            break
    return loop


def unguarded(fn: Callable[[], T]) -> T:
    """Call `fn` with the guards off. Nothing is recorded, so it must not affect the run."""
    loop = guarded_loop()
    return fn() if loop is None else loop.state.call_read_only(SIDE_EFFECT, fn)


def forbid(loop: Loop, message: str) -> NoReturn:
    if loop.state.halted:
        loop.abort_caller()
    if "driftway.extras.pydantic_ai" not in sys.modules and any(
        module_of(frame).startswith("pydantic_ai.") for frame, _ in stack_in_turn()
    ):
        message += (
            " To run an agent in a workflow, give it capabilities=[Durability()], "
            "from driftway.extras.pydantic_ai."
        )
    error = ForbiddenCallError(message)
    # In a query, only the query fails.
    raise error if loop.state.querying else loop.state.fail(error)


def forbid_io(loop: Loop, what: str, call: str) -> NoReturn:
    forbid(
        loop,
        f"Workflow code cannot {what} ({call}), because every replay would do it again. "
        "Move that work into an activity.",
    )


def forbid_reading(loop: Loop, what: str, call: str) -> None:
    """Block the run for a read that has no side effect, but that replay could not repeat."""
    state = loop.state
    started_with = state.main and state.started.workflow_definition_fingerprint
    if state.replaying and started_with == state.definition.fingerprint:
        return  # This code committed the turn, so nothing is gained by refusing it afterwards.
    forbid(
        loop,
        f"Workflow code cannot {what} ({call}), because a replay could get another answer. "
        f"Make the call in side_effect() or an activity, or end the line with `{OPT_OUT}` "
        "if the answer cannot affect the run.",
    )


def is_internal_call(wrappers: tuple[str, ...], *trusted: str) -> bool:
    """Whether the standard library or a `trusted` package makes the call for itself.

    Frames of the modules in `wrappers` are skipped, since those only pass a caller's request on.
    """
    for frame, _ in stack_in_turn():
        module = module_of(frame)
        if not f"{module}.".startswith((*wrappers, *_GUARDS)):
            package = module.partition(".")[0]
            return package in sys.stdlib_module_names or package in trusted
    return False


def unless_exempt(real: Function, substitute: Function) -> Function:
    """Return a function that calls `substitute(loop, ...)` if the guards apply, or else `real`."""

    def call(*args: Any, **keywords: Any) -> Any:
        loop = guarded_loop()
        return substitute(loop, *args, **keywords) if loop else real(*args, **keywords)

    return call


def forbid_function(module: ModuleType, name: str, what: str) -> None:
    """Make a module's function block the run, if this platform has the function."""
    if real := vars(module).get(name):
        call = checked(
            real, lambda loop, *_: forbid_reading(loop, what, f"{module.__name__}.{name}")
        )
        vars(module)[name] = make_replacement(module, name, call)


def checked(real: Function, check: Callable[..., object]) -> Function:
    """Wrap `real`, so that a call from workflow code first runs `check(loop, *args)`."""
    # Bound here, because a file may be read while the interpreter clears this module.
    running, workflow_loop = asyncio._get_running_loop, Loop

    def call(*args: Any, **keywords: Any) -> Any:
        if type(running()) is workflow_loop and (loop := guarded_loop()):
            check(loop, *args)
        return real(*args, **keywords)

    return call
