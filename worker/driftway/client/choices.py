"""Validate an option whose value is one of a few words, such as `reuse` or `overlap`."""

from typing import TypeVar, cast, get_args

from driftway.model.errors import UsageError
from driftway.model.names import trim

T = TypeVar("T")


def check_policy(given: T, what: str, kind: object) -> T:
    """Return the member of the `Literal` type `kind`, ignoring case, spaces and `-` for `_`."""
    word = trim(given).lower().replace("-", "_") if isinstance(given, str) else given
    if word not in get_args(kind):
        known = ", ".join(get_args(kind))
        raise UsageError(f"There is no {what} policy {given!r}. Use one of: {known}.")
    return cast(T, word)
