"""Decide who may use the console, and under which host names it answers."""

import hmac
import ipaddress
import re
import secrets
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from typing import Final, NamedTuple

from driftway.api import Api
from driftway.api.tokens import TOKEN_VARIABLE, load_token, token_advice
from driftway.client import Client
from driftway.model.errors import UsageError
from driftway.model.names import trim

SESSION_SECONDS: Final = 12 * 3600
_LINKED_SESSION_SECONDS = 365 * 24 * 3600
"""A sign-in link works only once, so its session must last as long as the console runs."""

_HOST = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::[0-9]{1,5})?", re.ASCII)
_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)


class Session(NamedTuple):
    """A signed-in browser."""

    id: str
    expires: int
    name: str
    """The name that was given at sign-in. It may be empty."""


def name_in(host: str) -> str | None:
    """Return the name or address in a Host header, or None if the header is malformed."""
    found = _HOST.fullmatch(host.lower())
    return found and (found["six"] or found["name"])


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


class Access:
    """The console's token, sessions and allowed hosts. `Guard` consults it for every request.

    `token` defaults to DW_CONSOLE_TOKEN. `hosts` are the names to answer to besides loopback.
    `service_token` is the HTTP API's narrower token, and opens no page.

    With no token, only the first browser that presents `link_code` is let in. `or_link=False` lets
    in everyone, so any user of the machine could then read payloads over loopback.

    `user_header` is the header in which a trusted proxy names the user. It opens no page either.

    ```python
    Console(load_settings(), Access(hosts=["ops.example.com"], read_only=True))
    ```
    """

    def __init__(
        self,
        *,
        token: str | None = None,
        service_token: str | None = None,
        hosts: Iterable[str] = (),
        read_only: bool = False,
        or_link: bool = True,
        user_header: str | None = None,
    ) -> None:
        secret = load_token(token, TOKEN_VARIABLE)
        self._api_tokens = secret, service_token
        self.by_link = or_link and not secret
        self.link_code = secrets.token_urlsafe() if self.by_link else None
        """The one-time sign-in code, or None once it has been used."""
        self.session_seconds = _LINKED_SESSION_SECONDS if self.by_link else SESSION_SECONDS
        self._token = secrets.token_bytes() if self.by_link else secret.encode()
        self.read_only = read_only
        self.user_header = None if user_header is None else trim(user_header)
        if self.user_header is not None and not _HEADER_NAME.fullmatch(self.user_header):
            raise UsageError("The user header must be a header's name, such as X-Forwarded-User.")
        self._signed_out: dict[str, int] = {}
        """When each session that was signed out would have expired, by its id."""
        self.hosts: set[str] = set()
        for host in hosts:
            if (name := name_in(trim(host))) is None:
                raise UsageError("A host to allow must be a bare name, such as ops.example.com.")
            self.hosts.add(name)
        # Browsers share cookies between ports, so each console needs its own cookie name.
        self.cookie = f"driftway_{self._sign('cookie')[:6]}"

    @property
    def needs_token(self) -> bool:
        return bool(self._token)

    def api(self, client: Client) -> Api:
        """Return the HTTP API, with the same tokens and the same read-only setting."""
        token, service_token = self._api_tokens
        return Api(client, token=token, service_token=service_token, read_only=self.read_only)

    def serve_on(self, address: str) -> None:
        """Allow this address, unless other machines could then connect without a token."""
        self.hosts.add(address)
        remote = [name for name in self.hosts if not is_loopback(name)]
        if remote and (self.by_link or not self._token):
            raise UsageError(
                f"Anyone who can reach {min(remote)} could read and stop your runs. "
                + token_advice()
            )

    def is_token(self, given: str) -> bool:
        return self.needs_token and hmac.compare_digest(trim(given).encode(), self._token)

    def use_link(self, given: str) -> bool:
        """Accept the sign-in code only once, so that a logged link is useless afterwards."""
        code = self.link_code
        if code is None or not hmac.compare_digest(given.encode(), code.encode()):
            return False
        self.link_code = None
        return True

    def new_session(self, name: str = "") -> str:
        """Return a signed cookie value to use instead of the token. A new token invalidates it."""
        expires = int(time.time()) + self.session_seconds
        encoded = urlsafe_b64encode(name.encode()).decode().rstrip("=")
        text = f"{expires}.{secrets.token_hex(8)}.{encoded}"
        return f"{text}.{self._sign(text)}"

    def session(self, cookie: str) -> Session | None:
        """Return the cookie's session, unless it is forged, has expired or was signed out."""
        text, _, signature = cookie.rpartition(".")
        genuine = hmac.compare_digest(signature.encode(), self._sign(text).encode())
        if not (self.needs_token and genuine and text.count(".") == 2):
            return None
        expires, id, name = text.split(".")
        if int(expires) <= time.time() or id in self._signed_out:
            return None
        return Session(id, int(expires), urlsafe_b64decode(f"{name}==").decode())

    def sign_out(self, session: Session) -> None:
        """Refuse copies of the session's cookie. Without a token, make a new sign-in code."""
        now = time.time()
        self._signed_out = {id: at for id, at in self._signed_out.items() if at > now}
        self._signed_out[session.id] = session.expires
        if self.by_link:
            self.link_code = secrets.token_urlsafe()

    def _sign(self, text: str) -> str:
        return hmac.new(self._token, text.encode(), "sha256").hexdigest()
