"""Reports where each of a run's tasks is waiting, and for what. It changes nothing."""

import asyncio
import itertools
import textwrap
from collections.abc import Mapping
from datetime import UTC, datetime
from types import FrameType
from typing import Any

from driftway.definition import Definition
from driftway.definition.sources import Source
from driftway.model.events import ActivityScheduled, ChildStarted, SignalReceived, UpdateReceived
from driftway.model.limits import STACK_TASKS
from driftway.model.locations import format_location
from driftway.model.stacks import Stack, StackFrame, TaskStack
from driftway.replay.asyncio_compat.timeouts import Timeout
from driftway.replay.asyncio_compat.waiting import Gathering
from driftway.replay.blocks import bug_in
from driftway.replay.commands.steps import Step
from driftway.replay.runtime import WorkflowRuntime
from driftway.replay.stack import is_user_frame, suspended_frames

_SOURCE_LINES = 8
_SOURCE_CHARACTERS = 1000
_MEMBERS_NAMED = 3

Position = tuple[FrameType, int]
"""A frame, and the offset of an instruction in its code."""


def raised_at(error: BaseException, definition: Definition) -> list[Position]:
    """Return the user's frames that an error passed through, outermost first."""
    positions, entry = [], error.__traceback__
    while entry is not None:
        if is_user_frame(entry.tb_frame, definition):
            positions.append((entry.tb_frame, entry.tb_lasti))
        entry = entry.tb_next
    return positions


def lines_at(position: Position) -> tuple[int, int]:
    """Return the first and last line of the expression at a position."""
    frame, offset = position
    first, last, _, _ = next(itertools.islice(frame.f_code.co_positions(), offset // 2, None))
    first = first or frame.f_code.co_firstlineno
    return first, last or first


class TaskStacks:
    """Reads the stacks of one run's tasks, for `Execution.stack`."""

    def __init__(
        self,
        runtime: WorkflowRuntime,
        handlers: Mapping[asyncio.Task[Any], SignalReceived | UpdateReceived],
    ) -> None:
        self._state, self._loop, self._handlers = runtime.state, runtime.loop, handlers
        self._lines: dict[Source, list[str]] = {}
        self._sleeps: dict[int, float] = {}
        """When each sleep is due, by the id of its future."""
        self._deadlines: dict[int, float] = {}
        """The earliest timeout of each task, and of each future of `asyncio.wait`."""
        for timer in runtime.timers.open.values() if runtime.timers else ():
            timeout = getattr(timer.fn, "__self__", None)
            target = timeout.owner if isinstance(timeout, Timeout) else next(iter(timer.args), None)
            found = self._sleeps if timer.purpose == "timer" else self._deadlines
            found[id(target)] = min(timer.due, found.get(id(target), timer.due))

    def stack(self) -> Stack:
        state = self._state
        tasks = [task for task in (state.main, *self._loop.tasks.values()) if task]
        raised = raised_at(bug_in(state.error), state.definition) if state.error else []
        stacks = []
        if raised:
            stacks.append(TaskStack("The code", "", [self._frame(at) for at in raised]))
        waiting = [task for task in tasks if not task.done()]
        stacks += [self._task_stack(task) for task in waiting[:STACK_TASKS]]
        answers = state.versions.answers if state.versions else {}
        versions = {id: answers.get(id) for id in state.definition.change_points}
        return Stack(stacks, len(waiting[STACK_TASKS:]), state.block, not state.block, versions)

    def _task_stack(self, task: asyncio.Task[Any]) -> TaskStack:
        frames = [frame for frame, _ in suspended_frames(task.get_coro())][::-1]
        own = [frame for frame in frames if is_user_frame(frame, self._state.definition)]
        called = frames[frames.index(own[-1]) + 1 :] if own else []
        awaited = getattr(task, "_fut_waiter", None)
        names = (frame.f_code.co_qualname for frame in called)
        call = next((f"{name}()" for name in names if not name.startswith("_")), "a future")
        deadlines = [self._deadlines.get(id(each)) for each in (task, awaited)]
        deadline = min(filter(None, deadlines), default=None)
        return TaskStack(
            self._name(task),
            "its turn to run" if awaited is None else self._describe(awaited, call),
            [self._frame((frame, frame.f_lasti)) for frame in own],
            None if deadline is None else datetime.fromtimestamp(deadline, UTC),
        )

    def _name(self, task: asyncio.Task[Any]) -> str:
        if message := self._handlers.get(task):
            return f"{'signal' if type(message) is SignalReceived else 'update'} {message.name}"
        return "handle" if task is self._state.main else task.get_name()

    def _describe(self, future: asyncio.Future[Any], default: str = "a future") -> str:
        if isinstance(future, Step):
            match command := future.command:
                case ActivityScheduled():
                    what = f"the activity {command.name}"
                case ChildStarted():
                    what = f"the child {command.workflow_id}"
                case _:
                    what = f"the sending of {command.name} to {command.workflow_id}"
            return f"{what} (step {command.step})"
        if isinstance(future, asyncio.Task):
            return self._name(future)
        if isinstance(future, Gathering):
            left = [member for member in future.members if not member.done()]
            more = f" and {len(left) - _MEMBERS_NAMED:,} more" if left[_MEMBERS_NAMED:] else ""
            return ", ".join(map(self._describe, left[:_MEMBERS_NAMED])) + more
        if (due := self._sleeps.get(id(future))) is not None:
            return f"a timer, due {datetime.fromtimestamp(due, UTC):%Y-%m-%d %H:%M:%S} UTC"
        return "a condition" if id(future) in self._loop.conditions else default

    def _frame(self, position: Position) -> StackFrame:
        frame, (first, last) = position[0], lines_at(position)
        code = frame.f_code
        # `Source` has the text that was imported, even if the file has been replaced since.
        source = Source.of(frame.f_globals, code)
        if source not in self._lines:
            self._lines[source] = source.decoded().split("\n")
        lines = self._lines[source][first - 1 : last] if source.holds(code) else []
        text = textwrap.dedent("\n".join(lines[:_SOURCE_LINES]))
        if lines[_SOURCE_LINES:] or text[_SOURCE_CHARACTERS:]:
            text = f"{text[:_SOURCE_CHARACTERS]}\n..."
        return StackFrame(format_location(code.co_filename, first), code.co_qualname, text)
