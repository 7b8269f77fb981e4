"""Write to the standard streams. Users' text passes through `printable` on its way there."""

import os
import re
import sys
from collections.abc import Iterable
from typing import IO, Final, NoReturn, TextIO

from driftway.model.errors import UsageError

PIPE_CLOSED: Final = 141
"""The status that a shell reports for a command killed by SIGPIPE."""

# Control characters, line breaks, bidirectional marks, and surrogates, which UTF-8 cannot encode.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SHORT = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}


def printable(text: str) -> str:
    """Escape the text to one line that cannot control a terminal. Compact JSON stays valid."""
    if text.isprintable():
        return text
    return _UNSAFE.sub(lambda found: _SHORT.get(found[0]) or f"\\u{ord(found[0]):04x}", text)


def indented(text: str, margin: str) -> list[str]:
    """Split text such as a traceback into lines. The margin stops them from passing for ours."""
    return [margin + printable(line.expandtabs()) for line in text.rstrip().split("\n")]


def exit_after_write_error(stream: IO[str], error: OSError) -> NoReturn:
    """End the command after a failed write: quietly, if the reader has just closed the pipe."""
    # Python flushes again at exit, and would print another error.
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if isinstance(error, BrokenPipeError):
        sys.exit(PIPE_CLOSED)
    raise UsageError(f"The output could not be written: {error.strerror}.") from None


def write(stream: TextIO, data: str | bytes) -> None:
    if isinstance(data, str):
        data = data.encode(stream.encoding, "backslashreplace")
    try:
        stream.flush()
        left = memoryview(data)
        while left:  # Under PYTHONUNBUFFERED, a write may be short.
            left = left[stream.buffer.write(left) :]
        stream.buffer.flush()
    except OSError as error:
        exit_after_write_error(stream, error)


def write_lines(stream: TextIO, lines: Iterable[str]) -> None:
    write(stream, "".join([f"{printable(line)}\n" for line in lines]))


def note(*lines: str) -> None:
    """Print lines for a person to stderr, away from the output that a script reads."""
    write_lines(sys.stderr, lines)


def print_error(message: str) -> None:
    note(f"Error: {message}")
