"""The API as an ASGI application in another program."""

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.applications import Starlette
from starlette.routing import Mount

from driftway.api import Api, schemas
from driftway.client import Client, Interceptor, UsageError
from driftway.client.client import RunOptions, StartOptions
from driftway.client.filters import Filters
from driftway.client.schedules import ScheduleOptions
from driftway.extras.tracing import Tracing
from tests.api.support import TOKEN, bearer, body_of, problem


def calling(app, token=TOKEN):
    transport = httpx.ASGITransport(app)
    return httpx.AsyncClient(transport=transport, base_url="http://app", headers=bearer(token))


async def test_it_serves_under_wherever_it_is_mounted(client):
    api = Api(client, token=TOKEN)
    async with calling(Starlette(routes=[Mount("/api/v1", api), Mount("/dw", api)])) as http:
        for mount in ("", "/dw"):
            id = f"a/b{mount}"
            started = await http.post(f"{mount}/api/v1/runs", json={"type": "Echo", "id": id})
            assert started.headers["location"].startswith(f"{mount}/api/v1/runs/a%2Fb")
            assert body_of(await http.get(started.headers["location"]))["id"] == id
            document = body_of(await http.get(f"{mount}/api/v1/openapi.json"))
            assert document["servers"] == [{"url": mount or "/"}]
    async with calling(Api(client, token=TOKEN, read_only=True)) as http:
        problem(await http.post("/api/v1/runs", json={"type": "Echo"}), 403, "forbidden")
        assert len(body_of(await http.get("/api/v1/runs"))["runs"]) == 2


async def test_a_start_joins_the_trace_of_its_caller(space, client):
    spans, provider, trace = InMemorySpanExporter(), TracerProvider(), "4b" * 16
    provider.add_span_processor(SimpleSpanProcessor(spans))
    traced = space.client(interceptors=[Tracing(provider)])
    async with traced, calling(Api(traced, token=TOKEN)) as http:
        for parent in f"00-{trace}-{'a7' * 8}-01", "not a trace":
            headers = {"traceparent": parent}
            started = await http.post("/api/v1/runs", json={"type": "Echo"}, headers=headers)
            assert started.status_code == 201
    joined = [span.context.trace_id == int(trace, 16) for span in spans.get_finished_spans()]
    assert joined == [True, False]


async def test_with_no_token_it_refuses_everyone():
    async with calling(Api(Client()), token="") as http:
        refused = problem(await http.get("/api/v1/runs"), 401, "unauthorized")
    assert "Set DW_CONSOLE_TOKEN" in refused["detail"]


def test_the_service_token_must_be_long_and_its_own(monkeypatch):
    for service_token in ("short", f"{TOKEN}\n"):
        monkeypatch.setenv("DW_SERVICE_TOKEN", service_token)
        with pytest.raises(UsageError, match="DW_SERVICE_TOKEN"):
            Api(Client(), token=TOKEN)


async def test_an_internal_error_is_logged_and_no_token_is(space, caplog):
    class Broken(Interceptor):
        async def client_call(self, call, proceed):
            raise RuntimeError("a private cause")

    client = space.client(interceptors=[Broken()])
    async with client, calling(Api(client, token=TOKEN)) as http:
        failed = await http.post("/api/v1/activities/complete", json={"token": "activity-s3"})
        problem(await http.get("/api/v1/runs"), 503, "schema-mismatch")
    assert "private" not in problem(failed, 500, "internal-error")["detail"]
    assert "a private cause" in caplog.text
    assert TOKEN not in caplog.text and "activity-s3" not in caplog.text


@pytest.mark.parametrize(
    ("options", "schema"),
    [
        (StartOptions, schemas.Start),
        (RunOptions, schemas.SignalWithStart),
        (ScheduleOptions, schemas.NewSchedule),
        (Filters, schemas.RunFilters),
    ],
)
def test_every_option_of_the_client_is_offered(options, schema):
    elsewhere = {"connection", "message_id", "id", "attributes", "check_args"}
    assert set(options.__annotations__) - elsewhere <= set(schema.__struct_fields__)
