"""A small event loop on which asyncio code runs in the same order every time."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from itertools import count
from typing import TYPE_CHECKING, Any, NoReturn, cast

from driftway.model.errors import LimitError, UsageError
from driftway.model.limits import TURN_CALLBACKS
from driftway.replay import cleanup
from driftway.replay.finalizers import COLLECTOR

if TYPE_CHECKING:
    from driftway.replay.execution import Execution

_get_running_loop = asyncio._get_running_loop
_set_running_loop = asyncio._set_running_loop
running_loop = cast("Callable[[], Loop]", asyncio.get_running_loop)

NATIVE_TASK_LIST = sys.version_info >= (3, 14)
"""Whether asyncio keeps its tasks in a list, which `all_tasks` reads in C."""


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


# The order of a set follows the hash. Hashing by number, not by address, makes it repeatable.


class Future(asyncio.Future[Any]):
    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        # Numbered only when hashed, so that one more lock or condition renumbers nothing.
        if not hasattr(self, "number"):
            self.number = next(cast(Loop, self.get_loop()).future_numbers)
        return self.number

    def set_name(self, name: object) -> None:
        """`create_task` passes a future through, and its callers then name it."""


class Task(asyncio.Task[Any]):
    __slots__ = ("context", "number")
    number: int
    context: Context
    """Python 3.11 has no `get_context()`."""

    def __hash__(self) -> int:
        return self.number


class Loop(asyncio.AbstractEventLoop):
    """Runs only between `enter` and `leave`, and only what the run's inputs have woken."""

    refusals = 0
    """Calls that have been turned away since it halted."""
    outer: asyncio.AbstractEventLoop | None = None
    """The loop that was running when this one was entered."""

    def __init__(self, runtime: "Execution") -> None:
        self.runtime = runtime
        self.ready: deque[Callback] = deque()
        self.tasks: dict[int, Task] = {}
        """Those that have not ended, by number. The body's is not among them."""
        self.cleaning: dict[asyncio.Task[Any], cleanup.Handling] = {}
        self.conditions: dict[int, tuple[Future, Callable[[], object]]] = {}
        self.future_numbers = count(1)
        self.now = 0.0
        self.halted = False
        self._task_number = 0
        self.budget = 0
        """Callbacks that this turn may still run."""
        self._outer_error: BaseException | None = None

    def enter(self) -> tuple[Any, ...]:
        outer = self.outer = _get_running_loop()
        task = None if outer is None else asyncio.current_task(outer)
        if outer is not None and task is not None:
            asyncio._leave_task(outer, task)  # Python 3.14 allows a thread one current task.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(self._generator_began, self._generator_dropped)
        _set_running_loop(self)
        self._outer_error = sys.exception()
        return outer, task, hooks

    def leave(self, entered: tuple[Any, ...]) -> None:
        outer, task, hooks = entered
        _set_running_loop(outer)
        self._outer_error = None
        sys.set_asyncgen_hooks(*hooks)
        if task is not None:
            asyncio._enter_task(outer, task)

    def _generator_began(self, generator: Any) -> None:
        if not (self.halted or self.runtime.journal.reader or COLLECTOR.is_caller()):
            self.runtime.generators().began(generator)

    def _generator_dropped(self, generator: Any) -> None:
        if not self.halted:
            self.runtime.generators().dropped(generator)

    def refuses_caller(self) -> bool:
        """Whether the caller must not affect the run: it has halted, or this is a finalizer."""
        if COLLECTOR.thread is not None and not self.halted and COLLECTOR.is_caller():
            self.runtime.fail(
                UsageError(
                    "Clean-up that the garbage collector started woke or cancelled a part of this "
                    "run, at a moment that replay cannot repeat. Close the generator or object "
                    "explicitly, as with contextlib.closing()."
                )
            )
        return self.halted

    def drain(self) -> None:
        """Run until every task waits for an input."""
        self._run_ready()
        woke = True
        while woke and self.conditions and not self.halted:
            woke = False
            # One waiter at a time, so that a condition still holds when its waiter resumes.
            for key, (future, predicate) in list(self.conditions.items()):
                if future.done() or self.check(future, predicate):
                    del self.conditions[key]
                    self._run_ready()
                    woke = True

    def check(self, future: Future, predicate: Callable[[], object]) -> bool:
        """Ask a predicate, and wake its waiter if it holds or raises."""
        try:
            if not self.runtime.reading("a wait_condition predicate", predicate):
                return False
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)
        return True

    def _run_ready(self) -> None:
        ready = self.ready
        while ready and not self.halted:
            self.budget -= 1
            if self.budget < 0:
                raise LimitError(
                    f"The code ran {TURN_CALLBACKS:,} steps without waiting for anything. "
                    "Wait with wait_condition() or a timer, not with sleep(0)."
                )
            callback = ready.popleft()
            if callback.fn is not None:
                callback.context.run(callback.fn, *callback.args)
            del callback  # A traceback can keep this frame, which must not keep a task.

    def run_newest(self) -> None:
        """Take the first step of the task that was just made, ahead of everything else."""
        if self.halted:
            return
        callback = self.ready.pop()
        assert callback.fn is not None
        callback.context.run(callback.fn, *callback.args)

    def note_wait(self) -> None:
        """The running task has made something to wait for."""
        error = sys.exception()
        if error is self._outer_error:
            error = None
        if error is not None or self.cleaning:
            cleanup.note_wait(self.cleaning, error, asyncio.current_task(self))

    def create_future(self) -> Future:
        self.note_wait()
        return Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> Any:
        if isinstance(coro, Future):
            return coro
        self.runtime.journal.writable("A task")
        self.note_wait()
        number = self._task_number = self._task_number + 1
        context = options.get("context")
        context = copy_context() if context is None else context
        task = self.tasks[number] = self.new_task(coro, number, context, options.get("name"))
        task.add_done_callback(self._forget)
        return task

    def new_task(self, coro: Any, number: int, context: Context, name: str | None = None) -> Task:
        task = Task.__new__(Task)
        task.number, task.context = number, context
        Task.__init__(task, coro, loop=self, name=name or f"Task-{number}", context=context)
        if not NATIVE_TASK_LIST:
            # Every run numbers from zero, so the hashes would collide in asyncio's set of tasks.
            asyncio._unregister_task(task)
        return task

    def _forget(self, task: Any) -> None:
        del self.tasks[task.number]
        if self.cleaning:
            self.cleaning.pop(task, None)
        self.runtime.task_ended(task)

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        handle = Callback(callback, args, copy_context() if context is None else context)
        if not (self.halted if COLLECTOR.thread is None else self.refuses_caller()):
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

    def get_task_factory(self) -> None:
        return None

    def get_exception_handler(self) -> None:
        return None

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Called when a future is collected, at no set time. `task_ended` does its job instead."""


def _lack(name: str) -> None:
    def lacking(loop: Loop, *args: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(
            f"A workflow's event loop has no {name}(), because Driftway runs the loop itself. "
            "Use `await`, or move the code that needs it into an activity."
        )

    setattr(Loop, name, lacking)


# The base class raises NotImplementedError with no message. The guards replace those that do I/O.
for _name in vars(asyncio.AbstractEventLoop).keys() - vars(Loop).keys():
    if not _name.startswith("_"):
        _lack(_name)
