"""Serve the console on a port until it is stopped."""

import errno
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

import uvloop

from driftway.console.access import Access
from driftway.console.app import application
from driftway.console.middleware import SIGN_IN
from driftway.console.pages import PAGES
from driftway.console.site import Site
from driftway.model.config.settings import Settings
from driftway.model.errors import SchemaError, UsageError
from driftway.monitoring import http_server

DEFAULT_PORT: Final = 8420

_LOCAL_NAMES = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}


def _listen(host: str, port: int, or_any_port: bool) -> socket.socket:
    try:
        return http_server.listen(host, port)
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
        taken = getattr(error, "errno", None) == errno.EADDRINUSE
        if taken and or_any_port:
            return _listen(host, 0, False)
        cause = "it is in use" if taken else str(error).partition(" (while")[0]
        raise UsageError(
            f"The console cannot listen on {host}, port {port}: {cause}. "
            "Choose another --host or --port."
        ) from None


class Console:
    """The console's web server. It binds its port when it is created, and answers once it runs.

    Port 0 picks a free port. With `or_any_port`, so does a port that is in use.

    ```python
    with Console(load_settings()).in_background() as url:
        print(url)
    ```
    """

    def __init__(
        self,
        settings: Settings,
        access: Access | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = DEFAULT_PORT,
        or_any_port: bool = False,
    ) -> None:
        access, host = access or Access(), host.strip().strip("[]").lower()
        if not host:
            raise UsageError("The host is empty. Give an address, such as 127.0.0.1.")
        access.serve_on(host)
        self._site = Site(settings, access, PAGES, self._announce_link)
        self._server = http_server.HttpServer(application(self._site))
        self._socket = _listen(host, port, or_any_port)
        name = _LOCAL_NAMES.get(host) or (f"[{host}]" if ":" in host else host)
        self.url = f"http://{name}:{self._socket.getsockname()[1]}"

    @property
    def link(self) -> str:
        """The URL to print for the user. It has the one-time sign-in code, if there is one."""
        code = self._site.access.link_code
        return f"{self.url}{SIGN_IN}?code={code}" if code else self.url

    def _announce_link(self) -> None:
        with suppress(OSError):  # Signing out must work even if nothing reads the output any more.
            print(f"Signed out. To sign in again, open {self.link}", flush=True)

    async def run(self) -> None:
        """Serve until `stop`. Raises `UnavailableError` if Postgres is unreachable at the start."""
        try:
            with suppress(SchemaError):  # A worker may soon migrate; pages show the error.
                await self._site.client.admin.check_schema()
            await self._server.serve([self._socket])
        finally:
            self._socket.close()
            await self._site.close()

    def stop(self) -> None:
        self._site.stopping = self._server.should_exit = True

    @contextmanager
    def in_background(self) -> Iterator[str]:
        """Serve from a thread, so that a worker's busy event loop does not delay pages."""
        thread = threading.Thread(target=lambda: uvloop.run(self.run()), name="console")
        thread.start()
        try:
            yield self.url
        finally:
            self.stop()
            thread.join()
