"""Validating JSON text that a person has typed or saved in a file."""

import json
import math
from collections import Counter

import msgspec
from msgspec import Raw

from driftway.model.errors import UsageError
from driftway.model.payloads.serializer import check_size


def compact(text: str, what: str, hint: str, *, is_payload: bool = True) -> Raw:
    """Validate the JSON and remove its white space. Numbers stay exactly as they were written."""
    data = _if_plainly_valid(text) or _validated(text, what, hint)
    return Raw(check_size(data, what) if is_payload else data)


def _if_plainly_valid(text: str) -> bytes | None:
    """A quick test: JSON that survives a round trip has no repeated key and no infinite number."""
    try:
        data = msgspec.json.format(text.encode(), indent=-1)
        return data if msgspec.json.encode(msgspec.json.decode(data)) == data else None
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None


def _validated(text: str, what: str, hint: str) -> bytes:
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
        return msgspec.json.format(text.encode(), indent=-1)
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
