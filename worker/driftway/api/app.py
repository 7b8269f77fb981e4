"""The ASGI application: authenticate a request, find its route, and write the answer."""

import asyncio
from urllib.parse import quote

from msgspec.json import encode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from driftway.api import openapi
from driftway.api.inputs import arguments_for
from driftway.api.problems import PROBLEM_JSON, Refusal, problem_of
from driftway.api.routes import PREFIX, ROUTES, Route
from driftway.api.schemas import RunRef
from driftway.api.tokens import TOKEN_VARIABLE, Tokens
from driftway.client import Client, Schedule
from driftway.model.errors import DriftwayError
from driftway.model.log import log

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        try:
            response = await self._answer(Request(scope, receive))
        except ClientDisconnect:
            return None
        except asyncio.CancelledError:
            # A server that stops cancels the long polls, and would answer them with a bare 500.
            detail = "The server is stopping. Send the request again, with any Idempotency-Key."
            await _problem_response(Refusal(503, "unavailable", detail))(scope, receive, send)
            raise
        except DriftwayError as error:
            response = _problem_response(error)
        except Exception:
            log().exception("An HTTP API request failed", method=scope["method"])
            detail = "The server had an internal error. Its log has the traceback."
            response = _problem_response(Refusal(500, "internal-error", detail))
        return await response(scope, receive, send)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        """Close the client at shutdown. A server sends this only to its outermost application."""
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._client.close()
        await send({"type": "lifespan.shutdown.complete"})

    async def _answer(self, request: Request) -> Response:
        scope, method = request.scope, "GET" if request.method == "HEAD" else request.method
        # Only the raw path tells a slash in an id from a slash between segments.
        path = (scope.get("raw_path") or quote(scope["path"]).encode()).decode("latin-1")
        segments = path.partition(f"{PREFIX}/")[2].split("/")
        if segments == ["openapi.json"] and method == "GET":
            return _json_response(openapi.document(_mount(scope)), 200, _HEADERS)
        granted = self._tokens.permissions(request.headers.get("authorization", ""))
        route = _route_for(method, segments)
        if route.permission not in granted:
            detail = f"This token can only start, message and read. Use {TOKEN_VARIABLE}."
            raise Refusal(403, "forbidden", detail)
        if self._read_only and method != "GET":
            raise Refusal(403, "forbidden", "This server is read-only. Use `dw` to make changes.")
        answer = await route.handler(self._client, **await arguments_for(route, segments, request))
        status, headers = route.statuses[type(answer)], _HEADERS
        if answer is None:
            return Response(None, status, headers)
        if status == 201:
            headers = {**headers, "location": _mount(scope) + _path_of(answer)}
        return _json_response(answer, status, headers)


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
    return quote(scope.get("root_path", "").removesuffix(PREFIX))


def _path_of(created: object) -> str:
    assert isinstance(created, RunRef | Schedule)
    kind, name = (
        ("runs", created.id) if isinstance(created, RunRef) else ("schedules", created.name)
    )
    # HTTP clients remove these two segments from a path. Names are trimmed when they are read.
    return f"{PREFIX}/{kind}/{quote(f'{name} ' if name in ('.', '..') else name, safe='')}"


def _json_response(value: object, status: int, headers: dict[str, str]) -> Response:
    return Response(encode(value), status, headers, "application/json")


def _problem_response(error: DriftwayError) -> Response:
    problem = problem_of(error)
    headers = {**_HEADERS, **(error.headers or {})} if isinstance(error, Refusal) else _HEADERS
    return Response(encode(problem), problem.status, headers, PROBLEM_JSON)
