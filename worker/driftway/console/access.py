"""Who may use the console, and under which names."""

import hmac
import ipaddress
import os
import re
import time
from collections.abc import Iterable
from typing import Final

from driftway.model.errors import UsageError
from driftway.model.names import trim

TOKEN_VARIABLE: Final = "DW_CONSOLE_TOKEN"
SHORTEST_TOKEN: Final = 16
SESSION_SECONDS: Final = 12 * 3600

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
    """With no `token`, DW_CONSOLE_TOKEN is read. `hosts` are names besides the local ones."""

    def __init__(
        self, *, token: str | None = None, hosts: Iterable[str] = (), read_only: bool = False
    ) -> None:
        secret = trim(os.environ.get(TOKEN_VARIABLE, "") if token is None else token)
        if secret and not (len(secret) >= SHORTEST_TOKEN and secret.isascii()):
            raise UsageError(
                f"The token must be {SHORTEST_TOKEN} or more ASCII characters. {_CURE}"
            )
        self._token = secret.encode()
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
        if not self._token and (open_to := [n for n in self.hosts if not is_loopback(n)]):
            raise UsageError(
                f"Anyone who can reach {min(open_to)} could read and stop your runs. {_CURE}"
            )

    def is_token(self, given: str) -> bool:
        return self.needs_token and hmac.compare_digest(trim(given).encode(), self._token)

    def new_session(self) -> str:
        """What a browser keeps in place of the token. Changing the token ends it."""
        expires = str(int(time.time()) + SESSION_SECONDS)
        return f"{expires}.{self._sign(expires)}"

    def is_session(self, given: str) -> bool:
        expires, _, signature = given.partition(".")
        genuine = hmac.compare_digest(signature.encode(), self._sign(expires).encode())
        return genuine and expires.isdigit() and int(expires) > time.time()

    def _sign(self, text: str) -> str:
        return hmac.new(self._token, text.encode(), "sha256").hexdigest()
