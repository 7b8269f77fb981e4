"""Validating the names and durations that users pass in."""

import re
from collections.abc import Collection, Iterable
from datetime import timedelta
from typing import Final

from driftway.model.errors import UsageError
from driftway.model.limits import DURATION_SECONDS, NAME_LENGTH, PRIORITY

Duration = float | timedelta

DEFAULT_QUEUE: Final = "default"
NO_MARKER: Final = ""
EVERY_MARKER: Final = "*"
UNITS: Final = {"day": 86400, "hour": 3600, "minute": 60, "second": 1, "week": 7 * 86400}

# Control characters, line separators, bidirectional and zero-width marks, and lone surrogates.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\u200b\ufeff\ud800-\udfff]"
)
# Braces would change a Redis key's hash tag. The others are syntax in lists of compatibility
# markers.
_RESERVED = re.compile(r"[,{}*\s]")


def trim(text: str) -> str:
    """Strip the white space and byte-order mark that saving and pasting can add."""
    return text.strip().strip("\ufeff\u200b").strip()


def check_name(value: object, what: str) -> str:
    """Return the trimmed name, or raise `UsageError`. Names are case-sensitive."""
    if not isinstance(value, str):
        raise UsageError(
            f"The {what} must be a string, not {type(value).__name__}. Convert it with str()."
        )
    name = trim(value)
    if not name:
        raise UsageError(f"The {what} is empty. Give it at least one character.")
    if len(name) > NAME_LENGTH:
        raise UsageError(f"The {what} has {len(name):,} characters. The limit is {NAME_LENGTH}.")
    if found := _UNPRINTABLE.search(name):
        raise UsageError(f"The {what} {name!r} has the character {found[0]!r}. Remove it.")
    return name


def _check_routing_name(value: object, what: str) -> str:
    name = check_name(value, what)
    if found := _RESERVED.search(name):
        raise UsageError(
            f"The {what} {name!r} has {found[0]!r}. Use no comma, brace, '*' or white space."
        )
    return name


def listed(given: Iterable[str] | str | None) -> list[str]:
    """Return a list for an option that takes one name, several names or None."""
    return [given] if isinstance(given, str) else list(given or ())


def check_queue(value: object) -> str:
    return _check_routing_name(value, "queue")


def check_marker(value: object) -> str:
    return _check_routing_name(value, "compatibility marker")


def to_seconds(value: Duration) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else value


def in_words(seconds: float) -> str:
    """Format a duration in the largest unit that divides it, such as `2 hours`."""
    name = next((name for name, size in UNITS.items() if seconds % size == 0), "second")
    count = seconds / UNITS[name]
    return f"{count:,.10g} {name}{'' if count == 1 else 's'}"


def check_duration(value: Duration, what: str, *, allow_zero: bool = False) -> float:
    """Return the duration in seconds, or raise `UsageError`."""
    seconds = to_seconds(value)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise UsageError(f"The {what} must be seconds or a timedelta, not {value!r}.")
    if not 0 <= seconds <= DURATION_SECONDS or (seconds == 0 and not allow_zero):
        least = "zero or more" if allow_zero else "more than zero"
        raise UsageError(f"The {what} is {value}. It must be {least}, and at most 1,000 years.")
    return float(seconds)


def check_timeout(value: Duration | None, what: str = "timeout") -> float | None:
    return None if value is None else check_duration(value, what)


def check_priority(value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int) or abs(value) > PRIORITY:
        raise UsageError(
            f"The priority is {value!r}. Give a whole number from {-PRIORITY} to {PRIORITY}. "
            "Higher goes first."
        )
    return int(value)  # It may be a member of an IntEnum.


def check_limit_key(value: object) -> str | None:
    return None if value is None else check_name(value, "limit key")


def check_volatile(names: object) -> frozenset[str]:
    """Validate the `volatile=` option, which takes one name or several."""
    given = [names] if isinstance(names, str) else names
    if not isinstance(given, Collection) or not all(isinstance(name, str) for name in given):
        raise UsageError(f'volatile is {names!r}. Name parameters or fields: volatile=["sent_at"].')
    return frozenset(given)


def check_aliases(aliases: object, name: str, what: str) -> tuple[str, ...]:
    """Return the earlier names of the activity or handler `name`, with no repeats."""
    if isinstance(aliases, str) or not isinstance(aliases, Collection):
        raise UsageError(f'aliases is {aliases!r}. Give a list of names: aliases=["old_name"].')
    return tuple(sorted({check_name(alias, what) for alias in aliases} - {name}))
