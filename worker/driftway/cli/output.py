"""Writing to the terminal. Users' text passes through `printable` on its way there."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import IO, Final, NoReturn, TextIO

from msgspec.json import encode

from driftway.model.errors import UsageError

PIPE_CLOSED: Final = 141
"""What a shell reports for any other command whose reader has gone."""

# Controls, line breaks, the marks that reorder text, and what UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDEST_COLUMN = 48
_SHORT = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}


def printable(text: str) -> str:
    """The text as one line that cannot drive a terminal. Compact JSON keeps its meaning."""
    if text.isprintable():
        return text
    return _UNSAFE.sub(lambda found: _SHORT.get(found[0]) or f"\\u{ord(found[0]):04x}", text)


def block(text: str, margin: str) -> list[str]:
    """Text of many lines, such as a traceback. The margin keeps them from posing as ours."""
    return [margin + printable(line.expandtabs()) for line in text.rstrip().split("\n")]


def _cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Rows in aligned columns, with nothing cut. A rich table takes seconds at 10,000 rows."""
    *columns, last = zip(*rows, strict=True)
    padded = []
    for column in columns:
        shown = {text: printable(text) for text in set(column)}
        width = min(max(map(_cells, shown.values())), _WIDEST_COLUMN)
        cells = {text: safe + " " * (width - _cells(safe)) for text, safe in shown.items()}
        padded.append(map(cells.__getitem__, column))
    return ["  ".join(row).rstrip(" ") for row in zip(*padded, last, strict=True)]


def give_up(stream: IO[str], error: OSError) -> NoReturn:
    """End the command after a failed write: quietly, if only its reader has gone."""
    # Python flushes once more as it exits, and would complain.
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if isinstance(error, BrokenPipeError):
        sys.exit(PIPE_CLOSED)
    raise UsageError(f"The output could not be written: {error.strerror}.") from None


def _write(stream: TextIO, data: str | bytes) -> None:
    if isinstance(data, str):
        data = data.encode(stream.encoding, "backslashreplace")
    try:
        stream.flush()
        left = memoryview(data)
        while left:  # Under PYTHONUNBUFFERED, a write may be short.
            left = left[stream.buffer.write(left) :]
        stream.buffer.flush()
    except OSError as error:
        give_up(stream, error)


def say(*lines: str) -> None:
    say_all(lines)


def say_all(lines: Iterable[str]) -> None:
    _write(sys.stdout, "".join([f"{printable(line)}\n" for line in lines]))


def say_json(data: bytes) -> None:
    """Compact JSON as one line, in UTF-8 whatever the locale."""
    _write(sys.stdout, f"{printable(data.decode())}\n".encode())


def confirm(as_json: bool, sentence: str, **facts: object) -> None:
    if as_json:
        say_json(encode(facts))
    else:
        say(sentence)


def note(*lines: str) -> None:
    """A remark for a person, kept out of the output that a script reads."""
    _write(sys.stderr, "".join(f"{printable(line)}\n" for line in lines))


def complain(message: str) -> None:
    note(f"Error: {message}")
