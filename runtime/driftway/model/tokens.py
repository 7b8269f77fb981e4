"""Tokens: an activity's key, signed with its namespace's secret. Whoever has one may end it."""

import hmac
import re

from driftway.model.errors import UsageError
from driftway.model.names import trim

_SIGNATURE = 32
# Only what needs no quoting in a URL or a shell, and in one letter case.
_TOKEN = re.compile(r"([0-9a-f-]{36}(?:\.[0-9]{1,10})?)_([0-9]{1,10})_[0-9a-f]{32}")


def token_of(secret: bytes, key: str) -> str:
    signature = hmac.digest(secret, key.encode(), "sha256").hex()[:_SIGNATURE]
    return f"{key.replace(':', '_')}_{signature}"


def key_of(secret: bytes, token: object) -> str:
    """The key of the task that the token stands for. No error quotes the token."""
    text = trim(token).lower() if isinstance(token, str) else ""
    if (found := _TOKEN.fullmatch(text)) is None:
        raise UsageError(
            "This is not an activity's token. Pass the whole of current_activity().token()."
        )
    key = f"{found[1]}:{found[2]}"
    if not hmac.compare_digest(text, token_of(secret, key)):
        raise UsageError(
            "This token was not made in this namespace, or has been changed. "
            "Check DW_NAMESPACE, and that it was copied whole."
        )
    return key
