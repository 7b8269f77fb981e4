"""A small event loop on which asyncio code runs in the same order every time."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from types import FrameType
from typing import Any, NoReturn, Protocol, cast

from driftway.model.errors import LimitError, UsageError
from driftway.model.limits import TURN_CALLBACKS
from driftway.replay.loop.cleanup import CleaningUp, update_cleaning_up
from driftway.replay.loop.finalizers import COLLECTOR
from driftway.replay.loop.generators import AsyncGenerators
from driftway.replay.loop.task_errors import TaskErrors, unretrieved_error
from driftway.replay.stack import is_engine_frame, stack_in_turn
from driftway.replay.state import ExecutionState

_get_running_loop = asyncio._get_running_loop
_set_running_loop = asyncio._set_running_loop
running_loop = cast("Callable[[], Loop]", asyncio.get_running_loop)

NATIVE_TASK_LIST = sys.version_info >= (3, 14)
"""Whether asyncio keeps its tasks in a list, which `all_tasks` reads in C."""

MAX_THROWS = 100
"""How many times code may swallow `Discarded` before stronger measures are taken."""


class Discarded(BaseException):
    """Thrown into the code of a run that is blocked or is being evicted from memory."""


class Callback:
    """The loop's `asyncio.Handle`."""

    __slots__ = ("args", "context", "fn")

    def __init__(self, fn: Callable[..., object], args: tuple[Any, ...], context: Context) -> None:
        self.fn: Callable[..., object] | None = fn
        self.args = args
        self.context = context

    def cancel(self) -> None:
        self.fn = None

    def cancelled(self) -> bool:
        return self.fn is None


class Future(asyncio.Future[Any]):
    """Hashed by a serial number, not by address, so that sets of futures iterate repeatably."""

    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        # Numbered on first hash, so that adding a lock or a condition renumbers no other future.
        if not hasattr(self, "number"):
            self.number = cast(Loop, self.get_loop()).next_future_number()
        return self.number

    def set_name(self, name: object) -> None:
        """Do nothing. `create_task` returns a future as it is, and asyncio then names it."""


class Task(asyncio.Task[Any]):
    """Hashed by a serial number, like `Future`."""

    __slots__ = ("context", "number")
    number: int
    context: Context
    """Python 3.11 has no `get_context()`."""

    def __hash__(self) -> int:
        return self.number


class TimerSource(Protocol):
    def start_timer(
        self, delay: float, fn: Callable[..., object], args: tuple[Any, ...], context: Context
    ) -> Callback: ...


class Loop(asyncio.AbstractEventLoop):
    """Owns one run's tasks, ready callbacks, conditions and async generators.

    It never sleeps or polls. `Execution` calls `enter`, resolves the futures that a turn's inputs
    complete, runs the loop until it is idle, and calls `leave`.
    """

    def __init__(self, state: ExecutionState, runtime: TimerSource) -> None:
        self.state = state
        self.runtime = runtime
        """`driftway.workflow` finds the current run through this attribute."""
        self.outer: asyncio.AbstractEventLoop | None = None
        """The loop that was running when this one was entered."""
        self.ready: deque[Callback] = deque()
        self.tasks: dict[int, Task] = {}
        """Unfinished tasks by number, except the body's."""
        self.cleaning_up: CleaningUp = {}
        self.cancelling_run = False
        """True while the code reacts to the cancellation of the whole run."""
        self.conditions: dict[int, tuple[Future, Callable[[], object]]] = {}
        self.generators: AsyncGenerators | None = None
        self.task_errors: TaskErrors | None = None
        self._future_number = self._task_number = 0
        self._callbacks_left = 0
        self._pauses = 0
        """How many times in this turn every task has been waiting."""
        self._aborted_calls = 0
        self._outer_error: BaseException | None = None
        self._outer_trace: tuple[Any] | None = None

    # Entering and leaving.

    def enter(self) -> tuple[Any, ...]:
        """Become the thread's running loop. Return what `leave` needs to restore."""
        outer = self.outer = _get_running_loop()
        task = None if outer is None else asyncio.current_task(outer)
        if outer is not None and task is not None:
            asyncio._leave_task(outer, task)  # Python 3.14 allows a thread one current task.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(self._generator_started, self._generator_dropped)
        _set_running_loop(self)
        self._outer_error = sys.exception()
        return outer, task, hooks

    def leave(self, entered: tuple[Any, ...]) -> None:
        outer, task, (firstiter, finalizer) = entered
        _set_running_loop(outer)
        self._outer_error = None
        sys.set_asyncgen_hooks(firstiter, finalizer)
        if task is not None:
            asyncio._enter_task(outer, task)
        if self._outer_trace is not None:
            sys.settrace(self._outer_trace[0])  # A debugger's or a coverage tool's.
            self._outer_trace = None

    def release(self) -> None:
        """Drop every reference but `state`, where finalizers find that the run has halted."""
        self.__dict__ = {"state": self.state}

    # Running code.

    def begin_turn(self) -> None:
        self._callbacks_left, self._pauses = TURN_CALLBACKS, 0

    def run_until_idle(self) -> None:
        """Run until every task waits for an input, closing async generators that are abandoned."""
        self._run_until_pause()
        while self.generators is not None and self._close_generators(everything=False):
            pass

    def _run_until_pause(self) -> None:
        self._run_ready()
        woke = True
        while woke and self.conditions and not self.state.halted:
            woke = False
            # One waiter at a time, so that a condition still holds when its waiter resumes.
            for key, (future, predicate) in list(self.conditions.items()):
                if future.done() or self.check_condition(future, predicate):
                    del self.conditions[key]
                    self._run_ready()
                    woke = True
        self._pauses += 1

    def _run_ready(self) -> None:
        ready, state = self.ready, self.state
        while ready and not state.halted:
            self._callbacks_left -= 1
            if self._callbacks_left < 0:
                raise LimitError(
                    f"The code ran {TURN_CALLBACKS:,} steps without waiting for anything. "
                    "Wait with wait_condition() or a timer, not with sleep(0)."
                )
            callback = ready.popleft()
            if callback.fn is not None:
                callback.context.run(callback.fn, *callback.args)
            del callback  # A traceback can keep this frame alive, and must not keep the task too.

    def start_newest_task(self) -> None:
        """Run the task that was just created up to its first wait, ahead of all other work."""
        if self.state.halted:
            return
        callback = self.ready.pop()
        assert callback.fn is not None
        callback.context.run(callback.fn, *callback.args)

    def add_condition(self, future: Future, predicate: Callable[[], object]) -> None:
        """Resolve the future once no callback is ready and the predicate holds."""
        self.conditions[id(future)] = future, predicate

    def check_condition(self, future: Future, predicate: Callable[[], object]) -> bool:
        """Call a predicate. If it holds or raises, resolve the future and return True."""
        try:
            if not self.state.call_read_only("a wait_condition predicate", predicate):
                return False
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)
        return True

    def cancel_run(self, main: asyncio.Task[Any]) -> bool:
        self.cancelling_run = True
        self.cleaning_up.setdefault(main, None)
        return main.cancel()

    def note_wait(self) -> None:
        """Call when the running task creates something to wait for. It keeps `cleaning_up` true."""
        error = sys.exception()
        if error is self._outer_error:
            error = None
        if error is not None or self.cleaning_up:
            update_cleaning_up(self.cleaning_up, asyncio.current_task(self), error)

    # Async generators.

    def ensure_generators(self) -> AsyncGenerators:
        if self.generators is None:
            self.generators = AsyncGenerators(self.state)
        return self.generators

    def close_all_generators(self) -> bool:
        """Close the generators that are still open. Return False if there were none."""
        self._pauses += 1  # Otherwise replay would close them in the previous pause.
        return self._close_generators(everything=True)

    def _close_generators(self, everything: bool) -> bool:
        generators = self.ensure_generators()
        if self.state.halted or not generators.start_closing(self, self._pauses, everything):
            return False
        self._run_until_pause()
        return True

    def _generator_started(self, generator: Any) -> None:
        if not (self.state.halted or self.state.read_only or COLLECTOR.is_caller()):
            self.ensure_generators().started(generator)

    def _generator_dropped(self, generator: Any) -> None:
        if not self.state.halted:
            self.ensure_generators().dropped(generator)

    # Callers that must not affect the run.

    def ignores_caller(self) -> bool:
        """Whether the run has halted. A call from a finalizer blocks the run, and so halts it."""
        if COLLECTOR.thread is not None and not self.state.halted and COLLECTOR.is_caller():
            self.state.fail(
                UsageError(
                    "Clean-up that the garbage collector started woke or cancelled a part of this "
                    "run, at a moment that replay cannot repeat. Close the generator or object "
                    "explicitly, as with contextlib.closing()."
                )
            )
        return self.state.halted

    def abort_caller(self) -> NoReturn:
        """Stop code that makes a synchronous call, such as `side_effect`, on a halted run."""
        self._aborted_calls += 1
        if self._aborted_calls > MAX_THROWS:
            # The code catches `Discarded` and retries. Only an error raised inside its `except`
            # clause can end that loop, and a trace function can raise one there.
            for frame, _ in stack_in_turn():
                if not is_engine_frame(frame):
                    frame.f_trace = _raise_at_next_line
            self._outer_trace = self._outer_trace or (sys.gettrace(),)
            sys.settrace(lambda frame, event, argument: None)
        raise Discarded

    # The interface of an asyncio loop.

    def create_future(self) -> Future:
        self.note_wait()
        return Future(loop=self)

    def next_future_number(self) -> int:
        self._future_number += 1
        return self._future_number

    def create_task(self, coro: Any, **options: Any) -> Any:
        if isinstance(coro, Future):
            return coro
        self.state.require_writable("A task")
        self.note_wait()
        number = self._task_number = self._task_number + 1
        context = options.get("context")
        context = copy_context() if context is None else context
        task = self.tasks[number] = self.new_task(coro, number, context, options.get("name"))
        task.add_done_callback(self._task_done)
        return task

    def new_task(self, coro: Any, number: int, context: Context, name: str | None = None) -> Task:
        """Create a task without adding it to `tasks`."""
        task = Task.__new__(Task)
        task.number, task.context = number, context  # `__init__` hashes the task.
        Task.__init__(task, coro, loop=self, name=name or f"Task-{number}", context=context)
        if not NATIVE_TASK_LIST:
            # Every run numbers from zero, so the hashes would collide in asyncio's set of tasks.
            asyncio._unregister_task(task)
        return task

    def _task_done(self, task: Any) -> None:
        del self.tasks[task.number]
        if self.cleaning_up:
            self.cleaning_up.pop(task, None)
        # A history under scheduling 1 may have continued past such an error, and must still replay.
        if unretrieved_error(task) is not None and (self.state.scheduling > 1 or self.state.live):
            self.task_errors = self.task_errors or TaskErrors()
            self.task_errors.new.append(task)

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        handle = Callback(callback, args, copy_context() if context is None else context)
        if not (self.state.halted if COLLECTOR.thread is None else self.ignores_caller()):
            self.ready.append(handle)
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        context = copy_context() if context is None else context
        return self.runtime.start_timer(delay, callback, args, context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self.call_later(when - self.state.now, callback, *args, context=context)

    def time(self) -> float:
        return self.state.now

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
        """Do nothing. asyncio calls this at unrepeatable times; `TaskErrors` does the job."""


def _raise_at_next_line(frame: FrameType, event: str, argument: object) -> Any:
    if event == "line":
        raise Discarded
    return _raise_at_next_line


def _mark_unsupported(name: str) -> None:
    def unsupported(loop: Loop, *args: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(
            f"A workflow's event loop has no {name}(), because Driftway runs the loop itself. "
            "Use `await`, or move the code that needs it into an activity."
        )

    setattr(Loop, name, unsupported)


# The base class raises NotImplementedError with no message. The guards replace the I/O methods.
for _name in vars(asyncio.AbstractEventLoop).keys() - vars(Loop).keys():
    if not _name.startswith("_"):
        _mark_unsupported(_name)
