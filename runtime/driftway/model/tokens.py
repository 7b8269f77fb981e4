"""Tokens for async completion: a task's key, signed with the namespace's secret.

Anyone who has the token can complete or fail the activity.
"""

import hmac
import re

from driftway.model.errors import UsageError
from driftway.model.names import trim

_SIGNATURE_LENGTH = 32
# Tokens use only lower-case characters that need no quoting in a URL or a shell.
_TOKEN = re.compile(r"([0-9a-f-]{36}(?:\.[0-9]{1,10})?)_([0-9]{1,10})_[0-9a-f]{32}")


def token_of(secret: bytes, key: str) -> str:
    signature = hmac.digest(secret, key.encode(), "sha256").hex()[:_SIGNATURE_LENGTH]
    return f"{key.replace(':', '_')}_{signature}"


def key_of(secret: bytes, token: object) -> str:
    """Verify a token and return its task's key. Errors never quote the token, which is a secret."""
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
