"""Parse search attributes, from a filter's dict and from the text typed in `dw` or the console."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import cast

from driftway.model.attributes import Value, check_key, check_value
from driftway.model.errors import UsageError
from driftway.model.events import to_text
from driftway.model.limits import ATTRIBUTES
from driftway.model.names import trim
from driftway.store.reads.attributes import AttributeCondition, Operator

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9].*")
_CONDITION = re.compile(r"([^<>=]*)(<=|>=|<|>|==?)(.*)", re.DOTALL)


def _parse_value(key: str, text: str) -> Value:
    """Return the number, bool or time that the text represents, or else the text itself."""
    with suppress(ValueError, OverflowError):
        if found := _NUMBER.fullmatch(text):
            return check_value(key, float(text) if found[2] else int(text))
        if _TIME.fullmatch(text):
            at = datetime.fromisoformat(text)
            return check_value(key, at if at.tzinfo else at.replace(tzinfo=UTC))
    return {"true": True, "false": False}.get(text.lower(), text)


def _condition_of(condition: object, given: object) -> AttributeCondition:
    operator = "="
    if isinstance(condition, str) and (found := _CONDITION.fullmatch(trim(condition))):
        if found[3]:
            raise UsageError(f"{condition!r} has a value in it. Write it as {{'amount>=': 100}}.")
        condition, operator = found[1], found[2].replace("==", "=")
    key = check_key(condition)
    value = check_value(key, given)
    text = value if isinstance(value, str) else to_text(value)
    parsed = _parse_value(key, text) if isinstance(value, str) else value
    values = dict.fromkeys(map(to_text, (parsed, text) if operator == "=" else (parsed,)))
    return AttributeCondition(key, cast(Operator, operator), list(values))


def conditions_of(attributes: object) -> tuple[AttributeCondition, ...]:
    """Parse a filter such as `{"tenant": "acme", "amount>=": 100}`.

    A string also matches the value that it represents, so `"100"` matches the number 100.
    """
    if not isinstance(attributes, Mapping):
        raise UsageError("Filter by attributes with a dict, such as {'tenant': 'acme'}.")
    if len(attributes) > ATTRIBUTES:
        raise UsageError(f"A filter may have {ATTRIBUTES} attributes. Drop some.")
    return tuple(_condition_of(condition, value) for condition, value in attributes.items())


def _split(words: Iterable[str]) -> dict[tuple[str, str], str]:
    """Map each word's attribute name and operator to its value."""
    split: dict[tuple[str, str], str] = {}
    for word in words:
        if (found := _CONDITION.fullmatch(word)) is None:
            raise UsageError(f"The attribute {word!r:.80} has no value. Write it as tenant=acme.")
        head, text = (check_key(found[1]), found[2].replace("==", "=")), trim(found[3])
        if split.setdefault(head, text) != text:
            raise UsageError(f"The attribute {head[0]!r} is given two values. Keep one.")
    return split


def _unquoted(text: str) -> str:
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] == '"' else text


def parse_attribute_filter(words: Iterable[str]) -> dict[str, str]:
    """Turn words such as `tenant=acme` and `amount>=100` into a filter's dict."""
    return {key + operator: _unquoted(text) for (key, operator), text in _split(words).items()}


def parse_attributes(words: Iterable[str]) -> dict[str, Value]:
    """Turn words such as `amount=100` into attributes. A value in double quotes is a string."""
    attributes: dict[str, Value] = {}
    for (key, operator), text in _split(words).items():
        if operator != "=":
            raise UsageError(f"The attribute {key!r} is set with '=', not with {operator!r}.")
        value = attributes[key] = (
            _parse_value(key, text) if text == _unquoted(text) else _unquoted(text)
        )
        if type(value) in (int, float) and to_text(value) != text:
            raise UsageError(
                f"As a number, the attribute {key!r} would be {value}. "
                f"""Write that, or keep it as text: '{key}="{text}"'."""
            )
    return attributes
