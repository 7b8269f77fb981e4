"""A uvicorn server that leaves signal handling and logging to the host process."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_DRAIN_SECONDS = 3
_HEAD_BYTES = 64 * 1024


class _BoundedHeadProtocol(HttpToolsProtocol):
    """Refuses headers that never end. httptools is the fast parser, but would buffer them all."""

    _head_bytes: int | None = None
    """What has arrived of an unfinished head, after the read in which it began."""

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            if self._head_bytes > _HEAD_BYTES:
                self.send_400_response(f"The headers are over {_HEAD_BYTES // 1024} KiB.")
                return
            self._head_bytes += len(data)
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


class HttpServer(uvicorn.Server):
    """Serves the probes or the console on sockets that the caller has opened with `listen`."""

    def __init__(self, application: ASGIApp) -> None:
        config = uvicorn.Config(
            application,
            http=_BoundedHeadProtocol,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        config.load()
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
