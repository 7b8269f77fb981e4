"""Find the line at which a function returned or raised, for the replay check's errors."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from driftway.model.locations import format_location
from driftway.release.statements import location_of


def _code_of(function: Callable[..., Any]) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


class ExitLines:
    """Records the line at which each of some functions last gave up control."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._codes = set(map(_code_of, functions))
        self._lines: dict[CodeType | None, int] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record during this block, unless a profiler is using the hook that this needs."""
        if sys.getprofile() is not None:
            yield
            return
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "return" and frame.f_code in self._codes:
            self._lines[frame.f_code] = frame.f_lineno

    def location(self, function: Callable[..., Any]) -> str:
        """Return `file:line` of the function's last exit, or else of its definition."""
        code = _code_of(function)
        if code is None or code not in self._lines:
            return location_of(function)
        return format_location(code.co_filename, self._lines[code])
