"""Read JSON arguments from the command line, a file or standard input."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Raw

from driftway.model.errors import UsageError
from driftway.model.limits import MIB, PAYLOAD_BYTES
from driftway.model.payloads.json_text import compact

FILE_BYTES: Final = 2 * PAYLOAD_BYTES
"""Larger than the payload limit, because a file's indentation is removed before it is sent."""

_STDIN = "-"
_TYPING_HINT = """Quote JSON for the shell, as in '"text"' or '{"a": 1}', or name a file: @path."""


def read_all(words: Sequence[str] | None) -> list[Raw]:
    """Return each argument as compact JSON. Numbers stay exactly as they were written."""
    words = words or ()
    if words.count(_STDIN) > 1:
        raise UsageError("Standard input holds one argument. Give the others inline or as @path.")
    return [_read(word, f"Argument {number}") for number, word in enumerate(words, 1)]


def read_keywords(word: str | None) -> dict[str, Raw] | None:
    """Return the members of the object that `--kwargs` gives."""
    if word is None:
        return None
    try:
        return msgspec.json.decode(_read(word, "--kwargs"), type=dict[str, Raw])
    except msgspec.ValidationError:
        raise UsageError("""--kwargs takes a JSON object, such as '{"year": 2031}'.""") from None


def _read(word: str, what: str) -> Raw:
    if word == _STDIN or word.startswith("@"):
        path = None if word == _STDIN else word[1:]
        what = f"{what} ({'standard input' if path is None else path})"
        return compact(_text_of(path, what), what, "Save one JSON value in it.")
    return compact(word.removeprefix("\ufeff"), what, _TYPING_HINT)


def _text_of(path: str | None, what: str) -> str:
    try:
        with nullcontext(sys.stdin.buffer) if path is None else Path(path).open("rb") as file:
            data = file.read(FILE_BYTES + 1)
        if len(data) > FILE_BYTES:
            raise UsageError(
                f"{what} is over {FILE_BYTES // MIB} MiB, and the limit is {PAYLOAD_BYTES // MIB} "
                "MiB of compact JSON. Store the data elsewhere and pass a reference to it."
            )
        return data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{what} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{what} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
