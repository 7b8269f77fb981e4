"""Turning an error into a block: its cause, and its place in the user's code."""

import sys
from collections.abc import Iterable, Iterator
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any

from driftway.definition import Definition
from driftway.model.errors import DriftwayError
from driftway.model.failures import is_failure, message_of, traceback_of
from driftway.model.locations import place
from driftway.model.status import Block

_ENGINE = "driftway."
_ENTRANCES = ("_turn", "query", "discard")


class Blocked(DriftwayError):
    """This code cannot move this run. Nothing of the turn may be kept."""

    def __init__(self, block: Block) -> None:
        super().__init__(str(block))
        self.block = block


def is_users(frame: FrameType, definition: Definition) -> bool:
    module = str(frame.f_globals.get("__name__"))
    package = module.partition(".")[0]
    if module.startswith(_ENGINE):
        return False
    return package == definition.cls.__module__.partition(".")[0] or not (
        package in sys.stdlib_module_names or "site-packages" in frame.f_code.co_filename
    )


def stack_in_turn() -> Iterator[tuple[FrameType, int]]:
    """The running frames, innermost first, up to where the engine entered the run, if it has."""
    inside: list[tuple[FrameType, int]] = []
    for frame, line in walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name in _ENTRANCES and module == "driftway.replay.execution":
            yield from inside
            return
        inside.append((frame, line))


def _awaiting(coroutine: Any) -> list[tuple[FrameType, int]]:
    frames = []
    # Python 3.11 can crash on `cr_await` of a coroutine that is running, which is on the stack.
    while (frame := getattr(coroutine, "cr_frame", None)) and not coroutine.cr_running:
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return frames[::-1]


def locate(error: BaseException | None, definition: Definition, body: object) -> str:
    """The user's line that raised; else the one that is running, or waiting; else `handle`."""
    raised = [] if error is None else list(walk_tb(error.__traceback__))[::-1]
    places: Iterable[tuple[FrameType, int]] = (*raised, *stack_in_turn(), *_awaiting(body))
    for frame, line in places:
        if is_users(frame, definition):
            return place(frame.f_code.co_filename, line)
    code = definition.interface.body.__code__
    return place(code.co_filename, code.co_firstlineno)


def bug_in(error: BaseException) -> BaseException:
    """The member of a group that makes it a bug."""
    while isinstance(error, BaseExceptionGroup) and not is_failure(error):
        error = next(member for member in error.exceptions if not is_failure(member))
    return error


def block_for(error: BaseException, definition: Definition, body: object) -> Block:
    error = bug_in(error)
    message, trace = message_of(error), ""
    if not isinstance(error, DriftwayError) and error.__traceback__ is not None:
        trace = traceback_of(error)
        message = (
            f"{message.rstrip('.') or 'It was raised in workflow code'}. "
            "Fix the code, or raise ApplicationError to fail the run on purpose."
        )
    location = locate(error, definition, body)
    return Block(type(error).__name__, message, location, definition.fingerprint, trace)
