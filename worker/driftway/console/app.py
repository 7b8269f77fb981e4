"""Build the ASGI application: its routes, static files, error pages and the HTTP API."""

import asyncio
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from driftway.console.live import TAB_HEADER
from driftway.console.middleware import SIGN_IN, SIGN_OUT, Guard, sign_in, sign_out
from driftway.console.pages import PAGES
from driftway.console.pages.actions import status_of
from driftway.console.rendering import STATIC, templates
from driftway.console.site import Page, Site
from driftway.model.errors import DriftwayError

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Static URLs include a digest of the files, so browsers may cache them indefinitely.
_FOR_A_YEAR = {"cache-control": "max-age=31536000, immutable"}


async def _static(body: bytes, type: str, request: Request) -> Response:
    return Response(body, media_type=type, headers=_FOR_A_YEAR)


async def _show(site: Site, page: Page, request: Request) -> Response:
    if request.method != "GET" or (tab := request.headers.get(TAB_HEADER)) is None:
        return await page.show(site, request)
    state = await page.state(site, request) if page.state else None
    return await site.live_pages.refresh(tab, state, partial(page.show, site, request))


def application(site: Site) -> ASGIApp:
    async def error_page(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, DriftwayError):
            status, message = status_of(error), str(error)
        else:
            status, message = 500, "The console had an internal error. Its log has the traceback."
        title = HTTPStatus(status).phrase.capitalize()
        live = status == 503 and request.method == "GET"  # It gives way to the page by itself.
        return site.render("error.html", status, title=title, message=message, live=live)

    templates()
    routes = [Route(p.path, partial(_show, site, p), methods=p.methods, name=p.path) for p in PAGES]
    routes.append(Route(SIGN_IN, sign_in, methods=("GET", "POST")))
    routes.append(Route(SIGN_OUT, sign_out, methods=("POST",)))
    for file in STATIC.iterdir():
        serve = partial(_static, file.read_bytes(), _TYPES[file.suffix])
        routes.append(Route(f"/static/{file.name}", serve, name=file.name))
    errors = (HTTPException, DriftwayError, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, error_page))
    app.state.site = site
    pages, api = Guard(app, site.access), site.access.api(site.client)

    async def pages_or_api(scope: Scope, receive: Receive, send: Send) -> None:
        # The API takes only a bearer token, which a browser never adds by itself. So it needs
        # none of the guard's checks on hosts and origins, and must not honour its cookie.
        if not scope["path"].startswith("/api/"):
            return await pages(scope, receive, send)
        with suppress(asyncio.CancelledError):  # Stopping a long poll needs no traceback.
            return await api(scope, receive, send)

    return pages_or_api
