"""Runs generated programs on asyncio's own event loop, with a virtual clock: the right answers.

This process never imports Driftway. The few names that programs take from `driftway.workflow`
are written here again, from what the manual says of them.
"""

import asyncio
import contextlib
import contextvars
import copy
import functools
import gc
import inspect
import selectors
import sys

from tests.replay.programs import world

_SAGAS = contextvars.ContextVar("sagas", default=())


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "The program waits for something that will never happen."
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = _Selector()
        super().__init__(self.clock)
        self.calls = []
        self.message_came = asyncio.Event()
        self.set_exception_handler(lambda loop, context: None)

    def time(self):
        return self.clock.now


class Workflow:
    pass


class ApplicationError(Exception):
    def __init__(self, message, retryable=True):
        super().__init__(message)


class ActivityError(Exception):
    pass


def activity(fn):
    """A call starts at once and gives a future. Cancelling the future does not undo the call."""

    def call(*args, **keywords):
        loop = asyncio.get_running_loop()
        loop.calls.append([loop.time(), fn.__name__, world.describe([args, keywords])])
        result, ended = loop.create_future(), asyncio.Event()
        for saga in _SAGAS.get():
            saga.steps.append(ended)

        def end():
            if not result.done():
                try:
                    result.set_result(world.finish(fn(*args, **keywords)))
                except ApplicationError:
                    result.set_exception(ActivityError())
            ended.set()

        loop.call_later(world.duration_of(fn.__name__, args[0]), end)
        return result

    return call


def signal(fn):
    return fn


query = signal


def update(fn):
    fn.validator = functools.partial(setattr, fn, "check")
    return fn


async def wait_condition(predicate):
    while not predicate():
        await asyncio.get_running_loop().message_came.wait()


async def _wait_for(awaitable, timeout):
    """As from Python 3.12. Driftway keeps to that on 3.11 too, where a second cancel differs."""
    async with asyncio.timeout(timeout):
        return await awaitable


class Saga:
    def __init__(self):
        self.steps, self.undos = [], []

    def undo(self, step, *args):
        self.undos.append((step, args))

    async def __aenter__(self):
        self.token = _SAGAS.set((*_SAGAS.get(), self))
        return self

    async def __aexit__(self, kind, error, traceback):
        _SAGAS.reset(self.token)
        if error is not None:
            undoing, cancel = asyncio.create_task(self.undo_all()), None
            while not undoing.done():
                try:
                    await asyncio.shield(undoing)
                except asyncio.CancelledError as cancelled:
                    cancel = cancelled
            if cancel is not None:
                raise cancel

    async def undo_all(self):
        while self.steps or self.undos:
            if self.steps:  # An undo never overtakes the work that it undoes.
                await self.steps.pop().wait()
            else:
                step, args = self.undos.pop()
                await step(*args)


def _scratch(instance):
    """A copy for queries and validators, whose changes must leave no trace."""
    scratch = copy.copy(instance)
    scratch.stock, scratch.approved = copy.copy(instance.stock), list(instance.approved)
    return scratch


async def _run(module, order):
    loop, instance = asyncio.get_running_loop(), module.Generated()
    answers, handlers = {}, []

    async def deliver(id, kind, name, args):
        fn = getattr(module.Generated, name)
        try:
            if hasattr(fn, "check"):
                fn.check(_scratch(instance), *args)
        except ValueError:
            answers[id] = "refused"
            return
        answer = fn(_scratch(instance) if kind == "query" else instance, *args)
        loop.message_came.set()
        loop.message_came.clear()
        if inspect.isawaitable(answer):
            answer = await answer
        if kind != "signal":
            answers[id] = answer

    def arrive(*message):
        handlers.append(loop.create_task(deliver(*message)))

    for number, (at, *message) in enumerate(module.MESSAGES):
        loop.call_at(at, arrive, str(number), *message, context=contextvars.Context())
    result = await loop.create_task(instance.handle(order))
    for handler in handlers:
        await handler
    calls = sorted(loop.calls)
    return {"result": result, "closed": loop.time(), "calls": calls, "answers": dict(answers)}


def observe(path):
    module, runs = world.load(path), {}
    for name, (_, due) in world.RUNS.items():
        with contextlib.redirect_stdout(None), asyncio.Runner(loop_factory=_Loop) as runner:
            runs[name] = runner.run(_run(module, module.order_for(name, due)))
        gc.collect()  # What a run leaves behind is finalized here, outside the next one.
    return runs


if __name__ == "__main__":
    sys.modules["driftway"] = sys.modules["driftway.workflow"] = sys.modules[__name__]
    if sys.version_info < (3, 12):
        asyncio.wait_for = _wait_for
    sys.unraisablehook = lambda error: None
    world.main(observe)
