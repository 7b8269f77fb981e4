"""The bearer tokens, and what each one allows."""

import hmac
import os
from enum import Enum
from typing import Final

from driftway.api.problems import Refusal
from driftway.model.errors import UsageError
from driftway.model.names import trim

TOKEN_VARIABLE: Final = "DW_CONSOLE_TOKEN"
SERVICE_TOKEN_VARIABLE: Final = "DW_SERVICE_TOKEN"
SHORTEST_TOKEN: Final = 16

_CHALLENGE = {"www-authenticate": "Bearer"}


class Permission(Enum):
    """What a route requires of the caller."""

    READ = "read"
    START = "start"
    MESSAGE = "message"
    OPERATE = "operate"


SERVICE_PERMISSIONS: Final = frozenset({Permission.READ, Permission.START, Permission.MESSAGE})
_EVERY_PERMISSION = frozenset(Permission)


def token_advice(variable: str = TOKEN_VARIABLE) -> str:
    return f"Set {variable} to a secret, such as the output of `openssl rand -hex 24`."


def load_token(given: str | None, variable: str) -> str:
    """Return the token that was given, or else the variable's. It is empty if there is none."""
    token = trim(os.environ.get(variable, "") if given is None else given)
    if token and not (len(token) >= SHORTEST_TOKEN and token.isascii()):
        raise UsageError(
            f"The token must be {SHORTEST_TOKEN} or more ASCII characters. {token_advice(variable)}"
        )
    return token


def bearer_in(authorization: str) -> str:
    """Return the token in an Authorization header, or an empty string."""
    scheme, _, token = authorization.partition(" ")
    return trim(token) if scheme.lower() == "bearer" else ""


class Tokens:
    """Holds the two tokens. `Api` asks it about every request."""

    def __init__(self, token: str | None, service_token: str | None) -> None:
        full = load_token(token, TOKEN_VARIABLE)
        service = load_token(service_token, SERVICE_TOKEN_VARIABLE)
        if full and full == service:
            raise UsageError(
                f"{SERVICE_TOKEN_VARIABLE} equals {TOKEN_VARIABLE}, so it would allow everything. "
                "Give it a secret of its own."
            )
        pairs = (full, _EVERY_PERMISSION), (service, SERVICE_PERMISSIONS)
        self._grants = [(secret.encode(), granted) for secret, granted in pairs if secret]

    def permissions(self, authorization: str) -> frozenset[Permission]:
        """Return what this Authorization header allows, or refuse the request with 401."""
        given = bearer_in(authorization).encode()
        for secret, granted in self._grants:
            if hmac.compare_digest(given, secret):
                return granted
        if not self._grants:
            detail = f"The server has no token, so its API is off. {token_advice()}"
        else:
            detail = (
                f"The token is {'wrong' if given else 'missing'}. Send the server's "
                f"{TOKEN_VARIABLE} or {SERVICE_TOKEN_VARIABLE} as `Authorization: Bearer TOKEN`."
            )
        raise Refusal(401, "unauthorized", detail, _CHALLENGE)
