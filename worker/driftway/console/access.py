"""Who may use the console, and under which names."""

import hmac
import ipaddress
import os
import re
import secrets
import time
from collections.abc import Iterable
from typing import Final

from driftway.model.errors import UsageError
from driftway.model.names import trim

TOKEN_VARIABLE: Final = "DW_CONSOLE_TOKEN"
SHORTEST_TOKEN: Final = 16
SESSION_SECONDS: Final = 12 * 3600
_LINKED_SESSION_SECONDS = 365 * 24 * 3600
"""A link cannot be used again, so its session lasts as long as the console runs."""

_HOST = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::[0-9]{1,5})?", re.ASCII)
_CURE = f"Set {TOKEN_VARIABLE} to a secret, such as the output of `openssl rand -hex 24`."


def name_in(host: str) -> str | None:
    """The name or address in a Host header, or None if it is malformed."""
    found = _HOST.fullmatch(host.lower())
    return found and (found["six"] or found["name"])


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


class Access:
    """With no `token`, DW_CONSOLE_TOKEN is read. `hosts` are names besides the local ones.

    With `or_link`, a console that has no token is closed to all but the first browser that brings
    `link_code`. Otherwise every user of the machine could read payloads through loopback.
    """

    def __init__(
        self,
        *,
        token: str | None = None,
        hosts: Iterable[str] = (),
        read_only: bool = False,
        or_link: bool = False,
    ) -> None:
        secret = trim(os.environ.get(TOKEN_VARIABLE, "") if token is None else token)
        if secret and not (len(secret) >= SHORTEST_TOKEN and secret.isascii()):
            raise UsageError(
                f"The token must be {SHORTEST_TOKEN} or more ASCII characters. {_CURE}"
            )
        self.by_link = or_link and not secret
        self.link_code = secrets.token_urlsafe() if self.by_link else None
        """None once it has been used."""
        self.session_seconds = _LINKED_SESSION_SECONDS if self.by_link else SESSION_SECONDS
        self._token = secrets.token_bytes() if self.by_link else secret.encode()
        self.read_only = read_only
        self.hosts: set[str] = set()
        for host in hosts:
            if (name := name_in(trim(host))) is None:
                raise UsageError("A host to allow must be a bare name, such as ops.example.com.")
            self.hosts.add(name)
        # Browsers share cookies between ports, so consoles on one machine need different names.
        self.cookie = f"driftway_{self._sign('cookie')[:6]}"

    @property
    def needs_token(self) -> bool:
        return bool(self._token)

    def serve_on(self, address: str) -> None:
        """Refuse to be reached from elsewhere, directly or through a proxy, without a token."""
        self.hosts.add(address)
        open_to = [name for name in self.hosts if not is_loopback(name)]
        if open_to and (self.by_link or not self._token):
            raise UsageError(
                f"Anyone who can reach {min(open_to)} could read and stop your runs. {_CURE}"
            )

    def is_token(self, given: str) -> bool:
        return self.needs_token and hmac.compare_digest(trim(given).encode(), self._token)

    def use_link(self, given: str) -> bool:
        """It works once, so a log that has kept the link gives nothing away afterwards."""
        code = self.link_code
        if code is None or not hmac.compare_digest(given.encode(), code.encode()):
            return False
        self.link_code = None
        return True

    def new_session(self) -> str:
        """What a browser keeps in place of the token. Changing the token ends it."""
        expires = str(int(time.time()) + self.session_seconds)
        return f"{expires}.{self._sign(expires)}"

    def is_session(self, given: str) -> bool:
        expires, _, signature = given.partition(".")
        genuine = hmac.compare_digest(signature.encode(), self._sign(expires).encode())
        return genuine and expires.isdigit() and int(expires) > time.time()

    def _sign(self, text: str) -> str:
        return hmac.new(self._token, text.encode(), "sha256").hexdigest()
