"""The clock, randomness and the environment, as libraries see them in workflow code.

The source scan refuses these in the project's own code. Code that it cannot see gets the turn's
time and a seeded generator. What cannot be made to repeat safely blocks the run.
"""

import datetime
import functools
import os
import random
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any, Final
from weakref import WeakKeyDictionary

from driftway.replay.callers import checked, forbid, forbid_reading, guarded_loop
from driftway.replay.faults import stack_in_turn
from driftway.replay.loop import Loop
from driftway.replay.patching import (
    Function,
    divert_class_method,
    divert_module,
    stand_in,
    wrap_method,
)

_CLOCKS: Final = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
_ENVIRONMENT_PLUMBING: Final = ("os", "posixpath", "collections.abc", "_collections_abc")

_generators: WeakKeyDictionary[Loop, tuple[str, dict[str, random.Random]]] = WeakKeyDictionary()


def _generator(loop: Loop) -> random.Random:
    """Apart from the run's own generator, and seeded anew at each step.

    So a draw that a replay does not repeat, as when a library fills a cache, shifts little.
    """
    run = loop.runtime
    step = f"{run.started.run_id}/{run.journal.steps}"
    if _generators.get(loop, ("",))[0] != step:
        _generators[loop] = step, {}
    streams = _generators[loop][1]
    # A replay skips queries and the encoding of arguments, so their draws must not count.
    stream = "reading" if run.journal.reader else ("encoding" if _is_encoding() else "code")
    if stream not in streams:
        streams[stream] = random.Random(f"{step}/{stream}")
    return streams[stream]


def _is_encoding() -> bool:
    return any(
        "encode" in frame.f_code.co_name
        and str(frame.f_globals.get("__name__")).startswith("driftway.")
        for frame, _ in stack_in_turn()
    )


def _either(real: Function, ours: Function) -> Function:
    """`ours`, which is given the loop, unless the caller is exempt."""

    def call(*args: Any, **keywords: Any) -> Any:
        loop = guarded_loop()
        return ours(loop, *args, **keywords) if loop else real(*args, **keywords)

    return call


def _divert_clock() -> None:
    def of_now(real: Function, convert: Callable[[float], object]) -> Function:
        return lambda loop, at=None, /: real(convert(loop.now) if at is None else at)

    def sleep(loop: Loop, seconds: float) -> None:
        if seconds:
            forbid(
                loop,
                "Workflow code cannot call time.sleep(), because it stalls the worker and the "
                "turn's clock stands still. Use `await sleep()`, or call it in an activity.",
            )

    local, strftime = time.localtime, time.strftime
    ours: dict[str, Function] = {
        **dict.fromkeys((*_CLOCKS, "clock_gettime"), lambda loop, *_: loop.now),
        **{
            f"{name}_ns": lambda loop, *_: round(loop.now * 1e6) * 1000
            for name in (*_CLOCKS, "clock_gettime")
        },
        **{name: of_now(vars(time)[name], float) for name in ("gmtime", "localtime", "ctime")},
        "asctime": of_now(time.asctime, local),
        "strftime": lambda loop, format, at=None: strftime(format, at or local(loop.now)),
        "sleep": sleep,
    }
    divert_module(time, {name: _either(vars(time)[name], ours[name]) for name in ours})

    def now(real: Function, cls: Any, *args: Any, **keywords: Any) -> Any:
        loop = guarded_loop()
        return cls.fromtimestamp(loop.now, *args, **keywords) if loop else real(*args, **keywords)

    def utcnow(real: Function, cls: Any) -> Any:
        loop = guarded_loop()
        return cls.fromtimestamp(loop.now, datetime.UTC).replace(tzinfo=None) if loop else real()

    divert_class_method(datetime.datetime, "now", now)
    divert_class_method(datetime.datetime, "utcnow", utcnow)
    divert_class_method(datetime.date, "today", now)


def _divert_randomness() -> None:
    def draw(name: str) -> Function:
        return lambda loop, *args, **keywords: getattr(_generator(loop), name)(*args, **keywords)

    names = [name for name in random.__all__ if name.islower()]
    divert_module(random, {name: _either(vars(random)[name], draw(name)) for name in names})

    def seeded(real: Function) -> Function:
        def seed(self: random.Random, a: object = None, version: int = 2) -> None:
            if a is None and (loop := guarded_loop()):
                a = _generator(loop).getrandbits(128)
            real(self, a, version)

        return seed

    wrap_method(random.Random, "seed", seeded)
    real_bytes = os.urandom

    def urandom(loop: Loop, size: int) -> bytes:
        # Only an id may be predictable. Any other caller may be making a key or a token.
        if any(frame.f_code is uuid4_code for frame, _ in stack_in_turn()):
            return _generator(loop).randbytes(size)
        forbid_reading(loop, "make secret random bytes", "os.urandom")
        return real_bytes(size)

    uuid4_code = getattr(uuid.uuid4, "__code__", None)
    ours = stand_in(os, "urandom", _either(real_bytes, urandom))
    vars(os)["urandom"] = vars(random)["_urandom"] = ours
    for module, name in (os, "getrandom"), (uuid, "uuid1"), (uuid, "uuid6"):
        if real := vars(module).get(name):
            call = checked(real, _refusal("make a unique value", f"{module.__name__}.{name}"))
            vars(module)[name] = stand_in(module, name, call)


def _refusal(what: str, call: str) -> Function:
    return lambda loop, *_: forbid_reading(loop, what, call)


def _check_environment(loop: Loop, environ: object, name: object = None, *_: object) -> None:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack_in_turn())
    caller = next(
        (
            module.partition(".")[0]
            for module in modules
            if module not in _ENVIRONMENT_PLUMBING and not module.startswith("driftway.replay.")
        ),
        "",
    )
    # Python and pydantic look up switches of their own, which do not reach the caller.
    if caller not in sys.stdlib_module_names and caller != "pydantic":
        call = "os.environ" if name is None else f"os.environ[{name!r}]"
        forbid_reading(loop, "use the environment", call)


def divert_ambient_sources() -> None:
    _divert_clock()
    _divert_randomness()
    check = functools.partial(checked, check=_check_environment)
    for name in ("__getitem__", "__iter__", "__setitem__", "__delitem__"):
        wrap_method(os._Environ, name, check)
