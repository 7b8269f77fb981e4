"""A command's results on stdout: lines of text, tables and JSON."""

import sys
from collections.abc import Iterable, Sequence

from msgspec.json import encode

from driftway.process.terminal import printable, write, write_lines

_WIDEST_COLUMN = 48


def _display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Align rows in columns, truncating nothing. A rich table takes seconds at 10,000 rows."""
    *columns, last = zip(*rows, strict=True)
    padded = []
    for column in columns:
        shown = {text: printable(text) for text in set(column)}
        width = min(max(map(_display_width, shown.values())), _WIDEST_COLUMN)
        cells = {text: safe + " " * (width - _display_width(safe)) for text, safe in shown.items()}
        padded.append(map(cells.__getitem__, column))
    return ["  ".join(row).rstrip(" ") for row in zip(*padded, last, strict=True)]


def say(*lines: str) -> None:
    say_all(lines)


def say_all(lines: Iterable[str]) -> None:
    write_lines(sys.stdout, lines)


def say_json(*values: bytes) -> None:
    """Print each value's compact JSON as one line, in UTF-8 whatever the locale."""
    write(sys.stdout, "".join([f"{printable(data.decode())}\n" for data in values]).encode())


def say_json_parts(parts: Iterable[bytes]) -> None:
    """Print one JSON value as one line, without ever holding all of it."""
    for part in parts:
        write(sys.stdout, printable(part.decode()).encode())
    write(sys.stdout, b"\n")


def confirm(as_json: bool, sentence: str, **facts: object) -> None:
    """Report what a command did: `facts` as JSON, or else `sentence`."""
    if as_json:
        say_json(encode(facts))
    else:
        say(sentence)
