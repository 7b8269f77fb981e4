"""Inspects the call stack, to tell the user's code from libraries and from the engine."""

import sys
from collections.abc import Callable, Iterator
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import Any, TypeVar

from driftway.definition import Definition
from driftway.model.locations import format_location

F = TypeVar("F", bound=Callable[..., Any])

_entry_points: dict[str, CodeType] = {}
"""By function name, because hashing a code object is slow."""


def entry_point(function: F) -> F:
    """Mark a function through which the engine enters workflow code."""
    _entry_points[function.__code__.co_name] = function.__code__
    return function


def stack_in_turn() -> list[tuple[FrameType, int]]:
    """Return the frames above the nearest entry point, innermost first, with their lines.

    The list is empty if workflow code is not running.
    """
    frames: list[tuple[FrameType, int]] = []
    for frame, line in walk_stack(sys._getframe(1)):
        code = frame.f_code
        if _entry_points.get(code.co_name) is code:
            return frames
        frames.append((frame, line))
    return []


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_engine_frame(frame: FrameType) -> bool:
    return module_of(frame).startswith("driftway.")


def is_user_frame(frame: FrameType, definition: Definition) -> bool:
    if is_engine_frame(frame):
        return False
    package = module_of(frame).partition(".")[0]
    return package == definition.cls.__module__.partition(".")[0] or not (
        package in sys.stdlib_module_names or "site-packages" in frame.f_code.co_filename
    )


def locate(error: BaseException | None, definition: Definition, body: object) -> str:
    """Return the most relevant `file:line` in the user's code.

    That is the first of: the line that raised `error`, the line that is running, the line at which
    the coroutine `body` is waiting, and the first line of `handle`.
    """
    raised = [] if error is None else list(walk_tb(error.__traceback__))[::-1]
    for frame, line in (*raised, *stack_in_turn(), *suspended_frames(body)):
        if is_user_frame(frame, definition):
            return format_location(frame.f_code.co_filename, line)
    code = definition.interface.body.__code__
    return format_location(code.co_filename, code.co_firstlineno)


def waiting_frames(coroutine: object, definition: Definition) -> list[FrameType]:
    """Return the frames of the user's code in which a coroutine waits, outermost first."""
    return [frame for frame, _ in suspended_frames(coroutine) if is_user_frame(frame, definition)][
        ::-1
    ]


def suspended_frames(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    """Return every frame in which a coroutine waits, innermost first, with their lines."""
    frames: list[tuple[FrameType, int]] = []
    # Python 3.11 can crash on `cr_await` of a running coroutine. Those are on the stack anyway.
    while (frame := getattr(coroutine, "cr_frame", None)) and not coroutine.cr_running:
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return reversed(frames)
