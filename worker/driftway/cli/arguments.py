"""JSON arguments, from the command line, a file or standard input."""

import json
import math
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Raw

from driftway.model.errors import UsageError
from driftway.model.limits import MIB, PAYLOAD_BYTES
from driftway.model.payloads import check_size

FILE_BYTES: Final = 16 * PAYLOAD_BYTES
"""A file may be over the limit on payloads by its indentation, which is not sent."""

_STDIN = "-"
_TYPING_HINT = """Quote JSON for the shell, as in '"text"' or '{"a": 1}', or name a file: @path."""


def read_all(words: Sequence[str] | None) -> list[Raw]:
    """Each word as compact JSON. Its numbers stay as they were written."""
    words = words or ()
    if words.count(_STDIN) > 1:
        raise UsageError("Standard input holds one argument. Give the others inline or as @path.")
    return [_read(word, f"Argument {place}") for place, word in enumerate(words, 1)]


def _read(word: str, what: str) -> Raw:
    if word == _STDIN or word.startswith("@"):
        path = None if word == _STDIN else word[1:]
        what = f"{what} ({'standard input' if path is None else path})"
        return _compact(_text_of(path, what), what, "Save one JSON value in it.")
    return _compact(word.removeprefix("\ufeff"), what, _TYPING_HINT)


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


def _compact(text: str, what: str, hint: str) -> Raw:
    def finite(number: str) -> None:
        if not math.isfinite(float(number)):
            raise UsageError(
                f"{what} has {number:.40}, which is not a number that can be stored. "
                "Use null or a string."
            )

    def distinct(pairs: list[tuple[str, object]]) -> None:
        if len(dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise UsageError(f"{what} has the key {key!r:.60} twice in one object. Keep one.")

    if not text.strip():
        raise UsageError(f"{what} is empty. {hint}")
    try:
        # The standard parser only checks: it can name a line and a column, which msgspec cannot.
        json.loads(text, parse_float=finite, parse_constant=finite, object_pairs_hook=distinct)
        return Raw(check_size(msgspec.json.format(text.encode(), indent=-1), what))
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise UsageError(f"{what} is not JSON: {cause}. {hint}") from None
    except RecursionError:
        raise UsageError(f"{what} is nested too deeply. Flatten it.") from None
    except UsageError:
        raise
    except (UnicodeEncodeError, msgspec.DecodeError):
        raise UsageError(f"{what} has text that is not valid Unicode. Give it as UTF-8.") from None
    except ValueError:
        raise UsageError(f"{what} has a number with too many digits. Use a string.") from None
