"""Parsing the durations and times that people type on the command line or in the console."""

import re
from contextlib import suppress
from datetime import datetime

from driftway.model.errors import UsageError
from driftway.model.names import UNITS, check_duration, trim

_DURATION = re.compile(r"([0-9]*\.?[0-9]+)\s*([smhdw]|(?:sec|min|second|minute|hour|day|week)s?)?")


def seconds_in(text: str, *, bare: bool = False) -> float:
    """Parse a duration such as `15min`. With `bare`, a number with no unit means seconds."""
    text = trim(text)
    found = _DURATION.fullmatch(text.lower())
    # "6M" may mean months. Reading it as minutes would prune runs that the user wants to keep.
    if found is None or text.endswith("M") or not (bare or found[2]):
        raise UsageError(
            f"The duration {text!r} is unclear. Give a number and a unit, such as 90s, 15min, "
            "12h, 30d or 4w."
        )
    unit = next(size for name, size in UNITS.items() if name[0] == (found[2] or "s")[0])
    return check_duration(float(found[1]) * unit, "duration", allow_zero=True)


def moment_in(text: str) -> datetime:
    """Parse an ISO 8601 time, which must have a UTC offset."""
    with suppress(ValueError):
        if (at := datetime.fromisoformat(trim(text).upper())).tzinfo is not None:
            return at
    raise UsageError(
        f"The time {text!r} is unclear. Give a date, a time and an offset, such as "
        "2031-05-01T09:00+02:00 or 2031-05-01T07:00Z."
    )
