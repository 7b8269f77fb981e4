"""Describe the routes as an OpenAPI 3.1 document."""

import inspect
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from types import NoneType
from typing import Any

import msgspec

from driftway.api import limits
from driftway.api.event_stream import EVENT_STREAM, EventStream
from driftway.api.problems import PROBLEM_JSON, Problem
from driftway.api.routes import PREFIX, ROUTES, Route
from driftway.api.tokens import SERVICE_PERMISSIONS
from driftway.model.limits import MIB, NAME_LENGTH

Json = dict[str, Any]

_NAME = {"type": "string", "minLength": 1, "maxLength": NAME_LENGTH}
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A repeat of the request with the same key takes effect once.",
    "schema": _NAME,
}
_LAST_EVENT_ID: Json = {
    "name": "Last-Event-ID",
    "in": "header",
    "description": "The id of the last event seen. It overrides `after`.",
    "schema": {"type": "string"},
}
_EVENT = {
    "description": "One server-sent event.",
    "type": "object",
    "required": ["data"],
    "properties": {name: {"type": "string"} for name in ("id", "event", "data")},
}
_ABOUT = (
    "Start, message and read durable workflow runs. Percent-encode ids and names in paths. "
    f"A body may have {limits.BODY_BYTES // MIB} MiB."
)


def document(mount: str) -> Json:
    """Return the document for an API whose paths come after `mount`, such as `/workflows`."""
    return {**_document(), "servers": [{"url": mount or "/"}]}


@cache
def _document() -> Json:
    used = [Problem, *(cls for r in ROUTES for cls in (r.body, *r.statuses))]
    classes = [cls for cls in dict.fromkeys(used) if cls not in (None, NoneType, EventStream)]
    references, components = msgspec.json.schema_components(
        classes, ref_template="#/components/schemas/{name}"
    )
    for component in components.values():
        for field in component.get("properties", {}).values():
            # Generators make a field that has a default required, even in a request.
            field.pop("default", None)
    schemas = dict(zip(classes, references, strict=True))
    paths: dict[str, Json] = {}
    for route in ROUTES:
        paths.setdefault(PREFIX + route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Driftway", "version": version("driftway"), "description": _ABOUT},
        "paths": paths,
        "security": [{"bearer": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[Any, Json]) -> Json:
    about = inspect.getdoc(route.handler) or ""
    if route.permission not in SERVICE_PERMISSIONS:
        about += "\n\nThe service token cannot do this."
    first, *rest = route.handler.__name__.split("_")
    responses: Json = {
        "default": {"description": "An error", **_content(schemas[Problem], PROBLEM_JSON)}
    }
    for answer, status in route.statuses.items():
        if answer is EventStream:
            content = _content(_EVENT, EVENT_STREAM)
        else:
            content = {} if answer is NoneType else _content(schemas[answer])
        responses[str(status)] = {"description": HTTPStatus(status).phrase, **content}
    operation: Json = {
        "operationId": first + "".join(map(str.title, rest)),
        "tags": [route.segments[0]],
        "summary": about.partition(".")[0],
        "description": about,
        "parameters": _parameters(route),
        "responses": responses,
    }
    if route.body is not None:
        required = any(field.required for field in msgspec.structs.fields(route.body))
        operation["requestBody"] = {"required": required, **_content(schemas[route.body])}
    return operation


def _content(schema: Json, media_type: str = "application/json") -> Json:
    return {"content": {media_type: {"schema": schema}}}


def _parameters(route: Route) -> list[Json]:
    found: list[Json] = [
        {"name": n, "in": "path", "required": True, "schema": _NAME} for n in route.parameters
    ]
    if route.query is not None:
        [query] = msgspec.json.schema_components([route.query])[1].values()
        for name, schema in query["properties"].items():
            # A query string has no null. The parameter is left out instead.
            [schema] = [each for each in schema.get("anyOf", [schema]) if each != {"type": "null"}]
            found.append({"name": name, "in": "query", "schema": schema})
    if route.resumes:
        found.append(_LAST_EVENT_ID)
    return [*found, _KEY] if route.takes_key else found
