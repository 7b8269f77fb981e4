"""Parse the values of a submitted form or of a query string."""

import math
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Final
from urllib.parse import parse_qsl

import msgspec
from msgspec import Raw
from starlette.exceptions import HTTPException
from starlette.requests import Request

from driftway.model.durations import moment_in
from driftway.model.errors import UsageError
from driftway.model.limits import INLINE_BYTES, MIB
from driftway.model.names import trim
from driftway.model.payloads.json_text import compact

FORM_BYTES: Final = 8 * INLINE_BYTES
"""The limit on a form. Percent-encoding can triple a payload, and indentation adds more."""

_MAX_FIELDS = 50
_ITEM = re.compile(r'(?:"[^"]*"|[^,])+')

Values = Mapping[str, str]


async def read_form(request: Request, limit: int = FORM_BYTES) -> dict[str, str]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"The form is over {limit / MIB:.2g} MiB. Send less.")
    try:
        return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=_MAX_FIELDS))
    except ValueError:
        raise UsageError("The form is malformed. Send it URL-encoded, in UTF-8.") from None


def text(values: Values, name: str) -> str | None:
    """Return the field without surrounding spaces, or None if it is blank."""
    return trim(values.get(name, "")) or None


def listed(values: Values, name: str) -> list[str]:
    """Split a comma-separated field. A comma inside double quotes does not split."""
    return [item for item in _ITEM.findall(text(values, name) or "") if item.strip()]


def integer(values: Values, name: str) -> int | None:
    if (given := text(values, name)) is None:
        return None
    try:
        return int(given)
    except ValueError:
        raise UsageError(f"The {name} is {given!r:.60}. Give a whole number.") from None


def flag(values: Values, name: str) -> bool:
    given = (text(values, name) or "no").lower()
    if given not in ("yes", "no", "true", "false"):
        raise UsageError(f"The filter {name} is {given!r:.60}. Give yes, or leave it out.")
    return given in ("yes", "true")


def moment(values: Values, name: str) -> datetime | None:
    return None if (given := text(values, name)) is None else moment_in(given)


def percentage(values: Values, name: str) -> float:
    given = text(values, name) or ""
    try:
        number = float(given.removesuffix("%"))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise UsageError(f"The share is {given!r:.60}. Give a percentage, such as 12.5.")
    return number


def arguments(values: Values, name: str) -> list[Raw]:
    """Parse comma-separated JSON values, keeping numbers exactly as they were typed."""
    hint = 'Give one JSON value for each, with commas between them, as in: "text", {"a": true}'
    listed = compact(f"[{text(values, name) or ''}]", "The list of arguments", hint)
    return msgspec.json.decode(listed, type=list[Raw])


def keywords(values: Values, name: str) -> dict[str, Raw] | None:
    """Parse one JSON object. Return None if the field is blank."""
    if (given := text(values, name)) is None:
        return None
    hint = 'Give one JSON object, as in: {"copies": 2}'
    try:
        return msgspec.json.decode(compact(given, "The keywords", hint), type=dict[str, Raw])
    except msgspec.ValidationError:
        raise UsageError(f"The keywords are not an object. {hint}") from None
