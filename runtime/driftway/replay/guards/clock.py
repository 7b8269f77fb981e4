"""Gives libraries in workflow code the turn's time instead of the real clock."""

import datetime
import time
from collections.abc import Callable
from typing import Any, Final

from driftway.replay.guards.callers import forbid, guarded_loop, unless_exempt
from driftway.replay.loop.event_loop import Loop
from driftway.replay.patching import Function, patch_class_method, patch_module

_CLOCKS: Final = (
    "time",
    "monotonic",
    "perf_counter",
    "process_time",
    "thread_time",
    "clock_gettime",
)


def guard_clock() -> None:
    def default_to_now(real: Function, convert: Callable[[float], object]) -> Function:
        return lambda loop, at=None, /: real(convert(loop.time()) if at is None else at)

    def sleep(loop: Loop, seconds: float) -> None:
        if seconds:
            forbid(
                loop,
                "Workflow code cannot call time.sleep(), because it stalls the worker and the "
                "turn's clock stands still. Use `await sleep()`, or call it in an activity.",
            )

    local, strftime = time.localtime, time.strftime
    substitutes: dict[str, Function] = {
        **dict.fromkeys(_CLOCKS, lambda loop, *_: loop.time()),
        **{f"{name}_ns": lambda loop, *_: round(loop.time() * 1e6) * 1000 for name in _CLOCKS},
        **{
            name: default_to_now(vars(time)[name], float)
            for name in ("gmtime", "localtime", "ctime")
        },
        "asctime": default_to_now(time.asctime, local),
        "strftime": lambda loop, format, at=None: strftime(format, at or local(loop.time())),
        "sleep": sleep,
    }
    patch_module(
        time, {name: unless_exempt(vars(time)[name], substitutes[name]) for name in substitutes}
    )

    def now(real: Function, cls: Any, *args: Any, **keywords: Any) -> Any:
        loop = guarded_loop()
        return (
            cls.fromtimestamp(loop.time(), *args, **keywords) if loop else real(*args, **keywords)
        )

    def utcnow(real: Function, cls: Any) -> Any:
        loop = guarded_loop()
        return cls.fromtimestamp(loop.time(), datetime.UTC).replace(tzinfo=None) if loop else real()

    patch_class_method(datetime.datetime, "now", now)
    patch_class_method(datetime.datetime, "utcnow", utcnow)
    patch_class_method(datetime.date, "today", now)
