"""Search attributes: small values attached to a run, by which users filter runs."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, date, datetime
from enum import Enum
from typing import Final
from uuid import UUID

from driftway.model.errors import UsageError
from driftway.model.limits import ATTRIBUTES
from driftway.model.names import check_name, trim

Value = str | int | float | bool
"""An attribute's value as it is stored."""
Given = Value | UUID | date | Enum
"""An attribute's value as users may pass it."""

SCHEDULE: Final = "schedule"
"""The attribute that names the schedule which started a run."""

_KEY = re.compile(r"[\w.-]+")


def check_key(given: object) -> str:
    key = check_name(given, "attribute name")
    if not _KEY.fullmatch(key):
        raise UsageError(
            f"The attribute name {key!r} may have only letters, digits, '_', '-' and '.'."
        )
    return key


def check_value(key: str, given: object) -> Value:
    """Return the value in its stored form, or raise `UsageError`."""
    what = f"attribute {key!r}"
    match given:
        case Enum():
            return check_value(key, given.value)
        case bool():
            return given
        case int() | float():
            if isinstance(given, float) and math.isfinite(given) and not given.is_integer():
                return float(given)
            if not -(2**63) <= given < 2**63:
                raise UsageError(f"The {what} is not a finite number of 64 bits. Use a string.")
            return int(given)
        case str():
            return trim(given) and check_name(given, what)
        case datetime():
            if given.utcoffset() is None:
                raise UsageError(f"The {what} is a time with no time zone. Give it a tzinfo.")
            # A fixed width makes the strings sort in time order.
            return given.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
        case UUID() | date():
            return str(given)
    raise UsageError(
        f"The {what} is a {type(given).__name__}. "
        "Use a string, number, bool, UUID, date, datetime or enum."
    )


def check_changes(given: object) -> dict[str, Value | None]:
    """Validate a dict of changes, in which None removes an attribute."""
    if not isinstance(given, Mapping):
        raise UsageError(f"Attributes are a dict of names and values, not {type(given).__name__}.")
    return {
        check_key(key): None if value is None else check_value(key, value)
        for key, value in given.items()
    }


def changed(before: Mapping[str, Value], changes: Mapping[str, Value | None]) -> dict[str, Value]:
    """Return the attributes after the changes, or raise `UsageError` if there are too many."""
    after = {key: value for key, value in {**before, **changes}.items() if value is not None}
    if len(after) > ATTRIBUTES:
        raise UsageError(
            f"The run would have {len(after):,} search attributes, and the limit is {ATTRIBUTES}. "
            "Keep only the attributes that you search by."
        )
    return after


def check_attributes(given: object) -> dict[str, Value]:
    return changed({}, check_changes(given))
