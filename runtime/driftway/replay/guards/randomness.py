"""Gives libraries in workflow code seeded random numbers, and refuses them secret ones."""

import os
import random
import uuid

from driftway.replay.guards.callers import (
    forbid_function,
    forbid_reading,
    guarded_loop,
    unless_exempt,
)
from driftway.replay.loop.event_loop import Loop
from driftway.replay.patching import Function, make_replacement, patch_module, wrap_method
from driftway.replay.stack import is_engine_frame, stack_in_turn


def _generator(loop: Loop) -> random.Random:
    """Return a generator that is separate from the run's own, and is seeded again at each step.

    So a draw that replay does not repeat, as when a library fills a cache, affects few others.
    """
    state = loop.state
    # Replay skips queries and the encoding of arguments, so their draws use separate streams.
    stream = "reading" if state.read_only else ("encoding" if _is_encoding() else "code")
    seed = f"{state.started.run_id}/{state.steps}/{stream}"
    if state.decoding_message:
        stream, seed = "message", f"{state.started.run_id}/message/{state.messages}"
    current = state.library_random.get(stream)
    if current is None or current[0] != seed:
        current = state.library_random[stream] = seed, random.Random(seed)
    return current[1]


def _is_encoding() -> bool:
    frames = (frame for frame, _ in stack_in_turn())
    return any("encode" in frame.f_code.co_name and is_engine_frame(frame) for frame in frames)


def guard_randomness() -> None:
    def draw(name: str) -> Function:
        return lambda loop, *args, **keywords: getattr(_generator(loop), name)(*args, **keywords)

    names = [name for name in random.__all__ if name.islower()]
    patch_module(random, {name: unless_exempt(vars(random)[name], draw(name)) for name in names})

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
    replacement = make_replacement(os, "urandom", unless_exempt(real_bytes, urandom))
    vars(os)["urandom"] = vars(random)["_urandom"] = replacement
    for module, name in (os, "getrandom"), (uuid, "uuid1"), (uuid, "uuid6"):
        forbid_function(module, name, "make a unique value")
