import asyncio
from contextvars import ContextVar

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from driftway.client import Interceptor, RunFailedError, SyncClient, UsageError
from driftway.extras.tracing import Tracing
from driftway.testing import WorkflowEnvironment, replay
from driftway.workflow import ApplicationError
from tests.e2e.plugins import vault
from tests.e2e.plugins.keys import OLD, SECRET
from tests.e2e.plugins.vault import Box, Branch, Echo, Lingers, Tour, Tree
from tests.space import until

TENANT = ContextVar("tenant")


class Notes(Interceptor):
    def __init__(self, name="", notes=None):
        self.name, self.notes = name, [] if notes is None else notes

    async def client_call(self, call, proceed):
        self.notes.append(f"{self.name}{call.kind} {call.name}".rstrip())
        try:
            return await proceed()
        finally:
            if self.name:
                self.notes.append(f"{self.name}done")

    async def activity(self, call, proceed):
        try:
            self.notes.append((call.name, call.args, call.keywords))
            return await proceed()
        except asyncio.CancelledError:
            self.notes.append("cancelled")
            raise


class Tenant(Interceptor):
    async def client_call(self, call, proceed):
        call.headers["tenant"] = TENANT.get()
        return await proceed()


@pytest.fixture
def traced():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter.get_finished_spans


async def test_every_call_goes_through_and_the_first_interceptor_is_outermost(space, client):
    seen, order = Notes(), []
    async with space.client(interceptors=[Notes("a ", order), Notes("b ", order)]) as nested:
        await nested.start(Echo, "")
    assert order == ["a start Echo", "b start Echo", "b done", "a done"]
    async with space.client(interceptors=seen) as client, space.worker(vault):
        box = await client.signal_with_start(Box, "", id="box", signal="put", signal_args=["x"])
        await box.signal(Box.put, "y")
        assert await box.update(Box.swap, "z", timeout=30) == "z"
        assert (await box.query(Box.peek, "q"))[-3:] == ["x", "y", "q"]
        await box.terminate()
        await (await client.start("Unserved")).cancel()
    assert seen.notes == [
        *("signal_with_start Box", "signal put", "update swap", "query peek", "terminate"),
        *("start Unserved", "cancel"),
    ]


async def test_an_interceptor_decides_an_attempt_and_sees_its_cancel(shared_servers):
    class Censor(Interceptor):
        async def activity(self, call, proceed):
            if call.args == ["rude"]:
                raise ApplicationError("refused", retryable=False)
            return (await proceed()).upper()

        def run_closed(self, run):
            raise RuntimeError("This must harm nothing.")

    seen = Notes()
    async with WorkflowEnvironment(
        vault, servers=shared_servers, interceptors=[seen, Censor]
    ) as env:
        assert await (await env.client.start(Echo, "hi")).result() == "HI"
        assert ("echo", ["hi"], {"also": "hi"}) in seen.notes
        with pytest.raises(RunFailedError, match="refused"):
            await (await env.client.start(Echo, "rude")).result()
        run = await env.client.start(Lingers, "")
        await until(lambda: ("linger", [""], {}) in seen.notes)
        await run.cancel()
        await until(lambda: "cancelled" in seen.notes)


async def test_headers_reach_activities_children_continuations_and_resets(space, client):
    async with space.worker(vault, cache=0), space.worker(vault, queues=["remote"]):
        run = await client.start(Tree, headers={"tenant": "acme"})
        await until(run.history)
        for turn in (1, 0):
            await run.reset(turn)
            await run.signal(Tree.go)
            assert await run.result() == ["acme"] * 3
        assert await (await client.start(Branch, True)).result() == [None]


@pytest.mark.parametrize(
    ("headers", "cause"),
    [({"n": 1}, "Use str keys"), ("a=b", "Use str keys"), ({"a": "x" * 20_000}, "limit is 16,384")],
)
async def test_bad_headers_are_refused(space, headers, cause):
    with pytest.raises(UsageError, match=cause):
        await space.client().start(Tree, headers=headers)


async def test_a_sync_clients_interceptors_see_the_callers_context(space):
    def call():
        TENANT.set("initech")
        with SyncClient(**space.options, interceptors=[Tenant()], payload_codec=OLD) as client:
            return client.start(Branch, False).result()

    async with space.worker(vault, payload_codec=OLD):
        assert await anyio.to_thread.run_sync(call) == ["initech"]


async def test_one_trace_has_each_span_once_across_workers_and_replays(space, traced):
    provider, finished = traced
    hooks, tracer = {"interceptors": [Tracing(provider)]}, provider.get_tracer("test")
    async with space.worker(vault, queues=["remote"], **hooks), space.client(**hooks) as client:
        async with space.worker(vault, cache=0, **hooks):
            with tracer.start_as_current_span("request") as request:
                run = await client.start(Tree)
            await until(lambda: len(finished()) == 4)
        async with space.worker(vault, cache=0, **hooks), space.client() as untraced:
            await untraced.run(run.id).signal(Tree.go)
            await run.result()
        replay(await run.export(), vault)
    spans = finished()
    assert sorted(span.name for span in spans) == [
        *["activity header"] * 4,
        *("request", "run Branch", "run Branch", "run Tree", "start Tree"),
    ]
    assert {span.context.trace_id for span in spans} == {request.context.trace_id}
    [start] = [span for span in spans if span.name == "start Tree"]
    assert start.attributes["driftway.workflow_id"] == run.id
    below = [span for span in spans if span.name.startswith(("activity", "run"))]
    assert {span.parent.span_id for span in below} == {start.context.span_id}


async def test_spans_mark_failures_and_hold_no_payload(space, traced):
    provider, finished = traced
    hooks = {"interceptors": [Tracing(provider)]}
    async with space.worker(vault, **hooks), space.client(**hooks) as client:
        await (await client.start(Tour, SECRET)).result()
    failed = [(s.name, s.attributes.get("error.type")) for s in finished() if not s.status.is_ok]
    assert failed == [
        ("activity stumble", "OSError"),
        ("activity stumble", "ApplicationError"),
        ("run Fails", None),
    ]
    assert SECRET not in "".join(span.to_json() for span in finished())


async def test_an_interceptor_replaces_arguments_before_they_are_checked(space, client):
    class Text(Interceptor):
        async def client_call(self, call, proceed):
            with pytest.raises(AttributeError, match=r"cannot replace call\.name"):
                call.name = "other"
            with pytest.raises(UsageError, match="a list or a tuple"):
                call.args = "text"
            call.args = [f"<{arg}>" for arg in call.args]
            call.signal_args = [f"<{arg}>" for arg in call.signal_args]
            return await proceed()

    async with space.client(interceptors=Text()) as client, space.worker(vault):
        echo = await client.start(Echo, 1)
        assert bytes((await until(echo.history))[0].event.args) == b'["<1>"]'
        box = await client.signal_with_start(Box, 1, id="box", signal=Box.put, signal_args=[2])
        await box.signal(Box.put, 3)
        assert await box.update(Box.swap, 4) == "<4>"
        assert (await box.query(Box.peek, 5))[-3:] == ["<2>", "<3>", "<5>"]
        await box.terminate("stop")
        with pytest.raises(RunFailedError, match="<stop>"):
            await box.result()
