"""Check each request's host, origin and credentials, and sign browsers in and out."""

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from driftway.api.tokens import bearer_in
from driftway.console.access import Access, is_loopback, name_in
from driftway.console.forms import read_form
from driftway.console.links import here
from driftway.console.rendering import render
from driftway.console.visitor import VISITOR, Visitor
from driftway.model.errors import UsageError
from driftway.model.names import check_name, trim

SIGN_IN = "/sign-in"
SIGN_OUT = "/sign-out"

_NAME_LENGTH = 200
_SIGN_IN_BYTES = 32_000
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    # With no-referrer, browsers would send our own forms with the Origin null.
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-store",
}


class Guard:
    """ASGI middleware that refuses unauthorized requests and adds the security headers."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await (self._refusal(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        access, headers, path = self._access, request.headers, request.scope["path"]
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        has_token = access.is_token(bearer_in(headers.get("authorization", "")))
        writes = request.method not in ("GET", "HEAD")

        # Prevent DNS rebinding: another site could point its name here and read the responses.
        name = name_in(host) or ""
        if not (is_loopback(name) or name in access.hosts or name == request.scope["server"][0]):
            return PlainTextResponse(
                "The console does not answer to this host name. Add it with --allow-host.", 403
            )
        is_own = origin is not None and origin.lower() in (f"http://{host}", f"https://{host}")
        if not is_own and (origin is not None or (writes and not has_token)):
            return PlainTextResponse(
                "This request did not come from the console's own pages: its Origin differs from "
                "its Host. A proxy must pass on the Host header unchanged.",
                403,
            )
        if path in (SIGN_IN, SIGN_OUT) or (path.startswith("/static/") and not writes):
            return None
        session = access.session(request.cookies.get(access.cookie, ""))
        if access.needs_token and not (has_token or session):
            return _ask_for_token(access, here(request), unsent=writes)
        name = session.name if session else ""
        if access.user_header:
            try:
                name = _name_from_proxy(request, access.user_header, required=writes)
            except UsageError as error:
                return PlainTextResponse(str(error), 403)
        VISITOR.set(Visitor(name, session))
        if access.read_only and (writes or path.startswith("/actions/")):
            return PlainTextResponse("This console is read-only. Use `dw` to make changes.", 403)
        return None


def _check_user_name(given: str) -> str:
    if len(name := trim(given)) > _NAME_LENGTH:
        raise UsageError(f"The name has {len(name):,} characters. The limit is {_NAME_LENGTH}.")
    return name and check_name(name, "name")


def _name_from_proxy(request: Request, header: str, *, required: bool) -> str:
    # The last, because a proxy that adds the header puts it after any that the browser sent.
    given = ["", *request.headers.getlist(header)][-1]
    name = _check_user_name(given.encode("latin-1").decode(errors="replace"))
    if required and not name:
        raise UsageError(
            f"The request has no {header} header to sign the action with, so nothing was done. "
            "Reach the console through its proxy."
        )
    return name


def _ask_for_token(
    access: Access, then: str, *, problem: str = "", unsent: bool = False, name: str = ""
) -> Response:
    """Show the sign-in form. `unsent` says that it takes the place of a form that was posted."""
    response = render(
        "sign_in.html", 401, access=access, then=then, problem=problem, unsent=unsent, name=name
    )
    response.headers["www-authenticate"] = "Bearer"
    return response


async def sign_in(request: Request) -> Response:
    access: Access = request.app.state.site.access
    if request.method != "POST":
        if request.method == "GET" and access.use_link(request.query_params.get("code", "")):
            return _start_session(request, access, "/")
        return RedirectResponse("/", 303)
    form = await read_form(request, _SIGN_IN_BYTES)
    then = form.get("then", "")
    if not then.startswith("/") or then[1:2] in ("/", "\\"):  # Those redirect to another host.
        then = "/"
    name = form.get("name", "")
    if not access.is_token(form.get("token", "")):
        return _ask_for_token(access, then, problem="That is not the token.", name=name)
    try:
        return _start_session(request, access, then, _check_user_name(name))
    except UsageError as error:
        return _ask_for_token(access, then, problem=str(error), name=name)


async def sign_out(request: Request) -> Response:
    site = request.app.state.site
    access: Access = site.access
    if session := access.session(request.cookies.get(access.cookie, "")):
        access.sign_out(session)
        if access.by_link:
            site.announce_link()
    response = RedirectResponse("/", 303)
    response.delete_cookie(access.cookie)
    return response


def _start_session(request: Request, access: Access, then: str, name: str = "") -> Response:
    response = RedirectResponse(then, 303)
    response.set_cookie(
        access.cookie,
        access.new_session(name),
        max_age=access.session_seconds,
        secure=request.headers.get("origin", "").startswith("https:"),
        httponly=True,
    )
    return response
