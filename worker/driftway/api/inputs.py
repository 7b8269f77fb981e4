"""Read and validate a request's path parameters, query string, Idempotency-Key and body."""

from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any
from urllib.parse import parse_qs, unquote_to_bytes

import anyio
import msgspec
from anyio.to_thread import run_sync
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from driftway.api.limits import BODY_BYTES, LARGE_BODY_SECONDS, SMALL_BODY_BYTES
from driftway.api.problems import Refusal
from driftway.api.routes import Route
from driftway.api.schemas import Input
from driftway.model.errors import UsageError
from driftway.model.limits import MIB
from driftway.model.names import check_name, trim
from driftway.model.payloads.json_text import compact

_BODY_HINT = 'Send a JSON object, such as {"args": []}.'


async def arguments_for(
    route: Route,
    segments: list[str],
    query_string: bytes,
    headers: Mapping[bytes, bytes],
    receive: Receive,
    admit_large: Callable[[], Awaitable[object]],
) -> dict[str, Any]:
    """Return the keywords for the route's handler. `admit_large` is awaited for a large body."""
    found: dict[str, Any] = {}
    for name, at in route.parameters.items():
        decoded = unquote_to_bytes(segments[at].encode("latin-1"))
        found[name] = _text(decoded, f"The {name} in the path")
    if route.query is not None:
        found["query"] = _query(route.query, query_string)
    elif query_string:
        raise UsageError(f"{route.method} {route.path} takes no query string. Remove it.")
    if route.takes_key:
        key = headers.get(b"idempotency-key")
        # The header's specification puts the key in quotes, and most clients leave them out.
        found["key"] = (
            None
            if key is None
            else check_name(_text(key.strip(b'"'), "The Idempotency-Key"), "Idempotency-Key")
        )
    if route.resumes:
        found["last_event_id"] = _text(headers.get(b"last-event-id", b""), "The Last-Event-ID")
    if route.body is not None:
        data = await _read(headers.get(b"content-length", b""), receive, admit_large)
        if len(data) <= SMALL_BODY_BYTES:
            found["body"] = _body(route.body, data)
        else:
            found["body"] = await run_sync(_body, route.body, data)
    return found


def _text(data: bytes, what: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise UsageError(f"{what} is not UTF-8 at byte {error.start}. Send UTF-8.") from None


def _invalid(what: str, schema: type[Input], error: msgspec.ValidationError) -> UsageError:
    names = ", ".join(schema.__struct_fields__)
    return UsageError(f"{what} is not valid: {error!s:.300}. Its fields are: {names}.")


@cache
def _repeatable(schema: type[Input]) -> frozenset[str]:
    fields = msgspec.structs.fields(schema)
    return frozenset(field.name for field in fields if field.default == ())


def _query(schema: type[Input], query_string: bytes) -> Input:
    _text(unquote_to_bytes(query_string), "The query string")
    fields: dict[str, object] = {}
    for name, values in parse_qs(_text(query_string, "The query string")).items():
        if name in _repeatable(schema):
            fields[name] = values
        elif len(values) > 1:
            raise UsageError(f"The query string has {name!r:.60} more than once. Keep one.")
        else:
            fields[name] = values[0]
    try:
        return msgspec.convert(fields, schema, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid("The query string", schema, error) from None


async def _read(
    declared: bytes, receive: Receive, admit_large: Callable[[], Awaitable[object]]
) -> bytes:
    if declared.isdigit() and int(declared) > BODY_BYTES:
        raise _too_large()
    chunks: list[bytes] = []
    if await _read_up_to(SMALL_BODY_BYTES, chunks, receive):
        return b"".join(chunks)
    await admit_large()
    with anyio.move_on_after(LARGE_BODY_SECONDS):
        if not await _read_up_to(BODY_BYTES, chunks, receive):
            raise _too_large()
        return b"".join(chunks)
    detail = f"The body did not arrive within {LARGE_BODY_SECONDS} s. Send it again."
    raise Refusal(408, "body-too-slow", detail)


async def _read_up_to(limit: int, chunks: list[bytes], receive: Receive) -> bool:
    """Add to `chunks`, and return whether they are the whole body and within the limit."""
    size = sum(map(len, chunks))
    while size <= limit:
        if chunks and not chunks[-1]:  # An empty chunk marks the end.
            return True
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        if chunk := message.get("body", b""):
            chunks.append(chunk)
            size += len(chunk)
        if not message.get("more_body", False):
            chunks.append(b"")
    return False


def _too_large() -> Refusal:
    detail = (
        f"The body is over the limit of {BODY_BYTES // MIB} MiB. "
        "Store the data elsewhere and pass a reference to it."
    )
    return Refusal(413, "body-too-large", detail)


def _body(schema: type[Input], data: bytes) -> Input:
    text = trim(_text(data, "The body")) or "{}"
    try:
        return msgspec.json.decode(
            compact(text, "The body", _BODY_HINT, is_payload=False), type=schema
        )
    except msgspec.ValidationError as error:
        raise _invalid("The body", schema, error) from None
