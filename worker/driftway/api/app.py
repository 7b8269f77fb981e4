"""The ASGI application: authenticate a request, find its route, and write the answer.

It speaks ASGI directly. Starlette's requests and responses would cost as much as a start does.
"""

import asyncio
import re
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from msgspec.json import encode
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from driftway.api import openapi
from driftway.api.event_stream import EventStream
from driftway.api.inputs import arguments_for
from driftway.api.problems import PROBLEM_JSON, Refusal, problem_of
from driftway.api.routes import PREFIX, ROUTES, Route
from driftway.api.schemas import RunRef
from driftway.api.start_groups import StartGroups
from driftway.api.tokens import TOKEN_VARIABLE, Tokens
from driftway.client import Client, Schedule
from driftway.model import trace_context
from driftway.model.errors import DriftwayError
from driftway.model.log import log

_JSON = (b"content-type", b"application/json")
_NO_STORE = (b"cache-control", b"no-store")
_is_plain = re.compile(r"[A-Za-z0-9_.-]+").fullmatch  # Ten times as fast as `quote`.
_FIXED_ROUTES = {(r.method, r.path[1:]): r for r in ROUTES if not r.parameters}
_START = _FIXED_ROUTES["POST", "runs"]


class _Response(Struct, frozen=True, gc=False):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes = b""

    async def write(self, send: Send) -> None:
        length = [(b"content-length", b"%d" % len(self.body))] if self.body else []
        headers = [*self.headers, *length, _NO_STORE]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})


class Api:
    """The HTTP API, as an ASGI application. It serves `/api/v1` under wherever it is mounted.

    `token` allows everything, and defaults to DW_CONSOLE_TOKEN. `service_token` can only start,
    message and read, and defaults to DW_SERVICE_TOKEN. With `read_only`, only GET is allowed.

    It accepts no cookie, so another site cannot make a signed-in browser call it.

    ```python
    app.mount("/api/v1", Api(client))
    ```
    """

    def __init__(
        self,
        client: Client,
        *,
        token: str | None = None,
        service_token: str | None = None,
        read_only: bool = False,
    ) -> None:
        self._client = client
        self._tokens = Tokens(token, service_token)
        self._read_only = read_only
        self._start_groups = StartGroups()
        self._large_body = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        headers = dict(scope["headers"])
        try:
            if b"traceparent" in headers and trace_context.awaits_parent():
                with trace_context.under(_trace_headers(headers)):
                    response = await self._answer(scope, headers, receive)
            else:
                response = await self._answer(scope, headers, receive)
        except ClientDisconnect:
            return None
        except asyncio.CancelledError:
            # A server that stops cancels the long polls, and would answer them with a bare 500.
            detail = "The server is stopping. Send the request again, with any Idempotency-Key."
            await _problem_response(Refusal(503, "unavailable", detail)).write(send)
            raise
        except DriftwayError as error:
            response = _problem_response(error)
        except Exception:
            log().exception("An HTTP API request failed", method=scope["method"])
            detail = "The server had an internal error. Its log has the traceback."
            response = _problem_response(Refusal(500, "internal-error", detail))
        if isinstance(response, EventStream):
            return await response(scope, receive, send)
        return await response.write(send)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        """Close the client at shutdown. A server sends this only to its outermost application."""
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._client.close()
        await send({"type": "lifespan.shutdown.complete"})

    async def _answer(
        self, scope: Scope, headers: dict[bytes, bytes], receive: Receive
    ) -> _Response | EventStream:
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        # Only the raw path tells a slash in an id from a slash between segments.
        path = (scope.get("raw_path") or quote(scope["path"]).encode()).decode("latin-1")
        path = path.partition(f"{PREFIX}/")[2]
        if path == "openapi.json" and method == "GET":
            return _Response(200, [_JSON], encode(openapi.document(_mount(scope))))
        granted = self._tokens.permissions(headers.get(b"authorization", b"").decode("latin-1"))
        segments = path.split("/")
        route = _FIXED_ROUTES.get((method, path)) or _route_for(method, segments)
        if route.permission not in granted:
            detail = f"This token can only start, message and read. Use {TOKEN_VARIABLE}."
            raise Refusal(403, "forbidden", detail)
        if self._read_only and method != "GET":
            raise Refusal(403, "forbidden", "This server is read-only. Use `dw` to make changes.")
        admitted = False

        async def admit_large() -> None:
            nonlocal admitted
            admitted = await self._large_body.acquire()

        try:
            query = scope["query_string"]
            arguments = await arguments_for(route, segments, query, headers, receive, admit_large)
            answer = await self._handle(route, arguments)
        finally:
            if admitted:
                self._large_body.release()
        if isinstance(answer, EventStream):
            return answer
        status = route.statuses[type(answer)]
        if answer is None:
            return _Response(status, [])
        if status == 201:
            location = (_mount(scope) + _path_of(answer)).encode()
            return _Response(status, [_JSON, (b"location", location)], encode(answer))
        return _Response(status, [_JSON], encode(answer))

    async def _handle(self, route: Route, arguments: dict[str, Any]) -> object:
        if route is not _START:
            return await route.handler(self._client, **arguments)
        try:
            if (released := self._start_groups.enter()) is not None:
                await released
            return await route.handler(self._client, **arguments)
        finally:
            self._start_groups.leave()


def _trace_headers(headers: dict[bytes, bytes]) -> dict[str, str]:
    names = b"traceparent", b"tracestate"
    return {name.decode(): headers[name].decode("latin-1") for name in names if name in headers}


def _route_for(method: str, segments: list[str]) -> Route:
    for route in ROUTES:
        if route.method == method and route.matches(segments):
            return route
    if allowed := ", ".join(route.method for route in ROUTES if route.matches(segments)):
        detail = f"This path does not take {method}. Use {allowed}."
        raise Refusal(405, "method-not-allowed", detail, {"allow": allowed})
    detail = f"There is no such path. {PREFIX}/openapi.json lists them. Write a / in an id as %2F."
    raise Refusal(404, "no-such-path", detail)


def _mount(scope: Scope) -> str:
    """Return the part of the path that comes before /api/v1."""
    root: str = scope.get("root_path", "")
    return root and quote(root.removesuffix(PREFIX))


def _path_of(created: object) -> str:
    if isinstance(created, RunRef):
        kind, name = "runs", created.id
    else:
        assert isinstance(created, Schedule)
        kind, name = "schedules", created.name
    # HTTP clients remove these two segments from a path. Names are trimmed when they are read.
    if name in (".", ".."):
        name += " "
    return f"{PREFIX}/{kind}/{name if _is_plain(name) else quote(name, safe='')}"


def _problem_response(error: DriftwayError) -> _Response:
    problem, extra = problem_of(error), error.headers if isinstance(error, Refusal) else None
    headers = {"content-type": PROBLEM_JSON, **(extra or {})}
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    return _Response(problem.status, pairs, encode(problem))
