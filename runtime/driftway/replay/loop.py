"""A small event loop on which asyncio code runs in the same order every time."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, NoReturn

from driftway.model.errors import LimitError
from driftway.model.limits import TURN_CALLBACKS

if TYPE_CHECKING:
    from driftway.replay.execution import Execution

_get_running_loop = asyncio._get_running_loop
_set_running_loop = asyncio._set_running_loop


class Callback:
    __slots__ = ("args", "context", "fn")

    def __init__(self, fn: Callable[..., object], args: tuple[Any, ...], context: Context) -> None:
        self.fn: Callable[..., object] | None = fn
        self.args = args
        self.context = context

    def cancel(self) -> None:
        self.fn = None

    def cancelled(self) -> bool:
        return self.fn is None


# asyncio keeps futures in sets, whose order follows the hash. Hashing by creation number, not by
# address, is what makes `wait`, `as_completed` and a TaskGroup's abort repeatable.


class Future(asyncio.Future[Any]):
    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        return self.number

    def set_name(self, name: object) -> None:
        """`create_task` passes a future through, and its callers then name it."""


class Task(asyncio.Task[Any]):
    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        return self.number


def _hash_gathering(future: Any) -> int:
    loop = future.get_loop()
    if not isinstance(loop, Loop):
        return object.__hash__(future)
    if not hasattr(future, "number"):
        future.number = loop.next_number()
    number: int = future.number
    return number


# `gather` is the one function that makes a future without asking the loop.
vars(asyncio.tasks)["_GatheringFuture"].__hash__ = _hash_gathering


def _ignore(generator: object) -> None:
    """An abandoned async generator must not be finished by the worker's own loop."""


class Loop(asyncio.AbstractEventLoop):
    """Runs only between `enter` and `leave`, and only what the run's inputs have woken."""

    def __init__(self, runtime: "Execution") -> None:
        self.runtime = runtime
        self.ready: deque[Callback] = deque()
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self.conditions: dict[Future, Callable[[], object]] = {}
        self.now = 0.0
        self.halted = False
        self.on_wait: Callable[[], None] | None = None
        self._numbers = 0
        self._budget = 0

    def enter(self) -> tuple[Any, ...]:
        outer = _get_running_loop()
        task = None if outer is None else asyncio.current_task(outer)
        if outer is not None and task is not None:
            asyncio._leave_task(outer, task)  # Python 3.14 allows a thread one current task.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(None, _ignore)
        _set_running_loop(self)
        self._budget = TURN_CALLBACKS
        return outer, task, hooks

    def leave(self, entered: tuple[Any, ...]) -> None:
        outer, task, hooks = entered
        _set_running_loop(outer)
        sys.set_asyncgen_hooks(*hooks)
        if task is not None:
            asyncio._enter_task(outer, task)

    def drain(self) -> None:
        """Run until every task waits for an input."""
        self._run_ready()
        woke = True
        while woke and self.conditions and not self.halted:
            woke = False
            # One waiter at a time, so that a condition still holds when its waiter resumes.
            for future, predicate in list(self.conditions.items()):
                if future.done() or self.check(future, predicate):
                    del self.conditions[future]
                    self._run_ready()
                    woke = True

    def check(self, future: Future, predicate: Callable[[], object]) -> bool:
        if not self.runtime.reading("a wait_condition predicate", predicate):
            return False
        future.set_result(None)
        return True

    def _run_ready(self) -> None:
        ready = self.ready
        while ready and not self.halted:
            self._budget -= 1
            if self._budget < 0:
                raise LimitError(
                    f"The code ran {TURN_CALLBACKS:,} steps without waiting for anything. "
                    "Wait with wait_condition() or a timer, not with sleep(0)."
                )
            callback = ready.popleft()
            if callback.fn is not None:
                callback.context.run(callback.fn, *callback.args)

    def run_newest(self) -> None:
        """Take the first step of the task that was just made, ahead of everything else."""
        callback = self.ready.pop()
        assert callback.fn is not None
        callback.context.run(callback.fn, *callback.args)

    def next_number(self) -> int:
        if self.on_wait is not None:
            self.on_wait()
        self._numbers += 1
        return self._numbers

    def create_future(self) -> Future:
        future = Future(loop=self)
        future.number = self.next_number()
        return future

    def create_task(self, coro: Any, **options: Any) -> Any:
        if isinstance(coro, Future):
            return coro
        task = Task.__new__(Task)
        task.number = self.next_number()
        Task.__init__(
            task, coro, loop=self, name=options.get("name"), context=options.get("context")
        )
        # Every run numbers from one, so these hashes would collide in asyncio's set of all tasks.
        asyncio._unregister_task(task)
        self.tasks[task] = None
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        del self.tasks[task]
        self.runtime.task_ended(task)

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        handle = Callback(callback, args, copy_context() if context is None else context)
        self.ready.append(handle)
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        context = copy_context() if context is None else context
        return self.runtime.timers().start(delay, callback, args, context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self.call_later(when - self.now, callback, *args, context=context)

    def time(self) -> float:
        return self.now

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Called when a future is collected, at no set time. `task_ended` does its job instead."""


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(loop: Loop, *args: object, **keywords: object) -> NoReturn:
        raise loop.runtime.journal.fail(
            RuntimeError(
                f"Workflow code cannot use threads, the network or subprocesses ({name}). "
                "Move that work into an activity."
            )
        )

    return refuse


for _name in dir(asyncio.AbstractEventLoop):
    if _name.startswith(("sock_", "subprocess_", "connect_", "add_")) or _name in (
        "run_in_executor",
        "getaddrinfo",
        "getnameinfo",
        "create_connection",
        "create_datagram_endpoint",
        "create_server",
        "create_unix_connection",
        "create_unix_server",
    ):
        setattr(Loop, _name, _refusal(_name))
