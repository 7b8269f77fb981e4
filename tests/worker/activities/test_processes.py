"""Activities with `executor="process"`, in real processes."""

import os
import sys
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from driftway.client import RunFailedError
from driftway.extras.tracing import Tracing
from driftway.model.errors import DefinitionError, UsageError
from driftway.model.interceptors import Interceptor
from driftway.testing import WorkflowEnvironment
from driftway.workflow import activity
from tests.space import until
from tests.worker.activities import process_flows as flows


async def result(client, *call, **options):
    return await (await client.start(*call, **options)).result()


async def failure(client, *call):
    with pytest.raises(RunFailedError) as raised:
        await result(client, *call)
    return raised.value.failure


async def pids_in(file):
    await until(file.exists)
    return [int(pid) for pid in file.read_text().split()]


def gone(pids):
    def alive(pid):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        return True

    return not any(map(alive, pids))


async def test_one_process_serves_many_calls_and_ends_with_its_worker(space, client, caplog):
    async with space.worker(flows):
        text, pid, id = await result(client, flows.report, "ab", kwargs={"times": 2}, id="r")
        assert (text, id) == ("abab", "r") and pid != os.getpid()
        assert [r.times for r in caplog.records if r.getMessage() == "Saw ab"] == [2]

        missing = await failure(client, flows.look_up, False)
        assert missing.type == "KeyError" and 'raise KeyError("sku")' in missing.traceback
        assert 'raise KeyError("sku")' in caplog.text
        assert bytes((await failure(client, flows.look_up, True)).details) == b'{"code":51}'
        assert await result(client, flows.throttled) == 2
        assert await result(client, flows.Meter.opened_in) == (pid, pid)
        assert await result(client, flows.hand_off, 5) == 5
    assert gone([pid])


async def test_an_activity_that_no_process_could_import_is_refused(space):
    @activity(executor="process")
    def nested() -> None: ...

    with pytest.raises(DefinitionError, match="top level"):
        await space.worker(nested).run()
    with pytest.raises(UsageError, match="executor"):
        activity(executor="fork")(print)


@pytest.mark.long
async def test_a_process_joins_the_trace_takes_large_values_and_must_send_heartbeats(space, client):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    async with space.worker(flows, interceptors=[Tracing(provider)]):
        parent = await result(client, flows.current_span)
        names = {span.context.span_id: span.name for span in spans.get_finished_spans()}
        assert names[parent] == "activity current_span"
        word = "é" * 400_000
        assert (await result(client, flows.report, word, kwargs={"times": 2}))[0] == word * 2
        assert "heartbeat_timeout" in (await failure(client, flows.falls_silent)).message


@pytest.mark.long
async def test_a_crash_is_a_failed_attempt_and_a_cancel_kills(space, client, tmp_path):
    async with space.worker(flows, process_slots=2):
        neighbour = await client.start(flows.spin, str(tmp_path / "pids"))
        pids = await pids_in(tmp_path / "pids")
        assert await result(client, flows.crash_then_resume) == 42
        crash = await failure(client, flows.segfault)
        assert crash.type == "ProcessCrashError" and "signal 11" in crash.message
        assert not gone(pids[:1])
        await neighbour.cancel()
        await until(lambda: gone(pids))


@pytest.mark.long
async def test_a_timeout_kills_and_leaves_out_the_start_of_the_process(space, client, tmp_path):
    async with space.worker(flows):
        timed_out = await failure(client, flows.spin.options(timeout=2), str(tmp_path / "pids"))
        assert timed_out.type == "TimeoutError"
        pids = await pids_in(tmp_path / "pids")
        await until(lambda: gone(pids))


@pytest.mark.long
async def test_nothing_outlives_a_killed_worker(space, client, tmp_path):
    space.write("spinning", Path(flows.__file__).read_text())
    worker = await space.spawn(space.write("other", ""), "spinning", "--process-slots", "1")
    await client.start("spin", str(tmp_path / "pids"))
    pids = await pids_in(tmp_path / "pids")
    worker.kill()
    await until(lambda: gone(pids))


@pytest.mark.long
async def test_it_hears_the_drain_and_passes_through_interceptors(space, client, tmp_path):
    class Shout(Interceptor):
        async def activity(self, call, proceed):
            return (await proceed()).upper()

    async with space.worker(flows, interceptors=[Shout()]):
        run = await client.start(flows.until_drain, str(tmp_path / "started"))
        await until((tmp_path / "started").exists)
    async with space.worker(flows, only="activities"), space.worker(flows):
        assert await run.result() == "DRAINED"


@pytest.mark.long
async def test_the_test_kit_uses_a_process_unless_it_replaces_something(shared_servers):
    async with WorkflowEnvironment(flows, servers=shared_servers) as env:
        assert (await result(env.client, flows.report, "a"))[1] != os.getpid()
        env.replace(flows.report, lambda word, times=1: ("fake", 0, None))
        assert (await result(env.client, flows.report, "a"))[0] == "fake"
        await env.deploy(flows, deps=flows.Meter())
        assert (await result(env.client, flows.report, "a"))[1] == os.getpid()


SCRIPT = """
import asyncio, multiprocessing
from driftway.client import Client
from driftway.worker import Worker
from driftway.workflow import Retry, Workflow, activity, current_activity

class Mirror:
    def encode(self, data): return data[::-1]
    def decode(self, data): return data[::-1]

CODEC = Mirror()

def square(number): return number * number

@activity(executor="process", retry=Retry(max_attempts=1), heartbeat_timeout=30)
def squares(count: int) -> int:
    assert current_activity().sync_client.settings.envelope.codec is CODEC
    for number in range(100_000):
        current_activity().heartbeat(number)
    with multiprocessing.Pool(1) as pool:
        return sum(pool.map(square, range(count)))

class Sum(Workflow):
    async def handle(self) -> int:
        return await squares(4)

async def main():
    async with Worker(Sum, payload_codec=CODEC), Client(payload_codec=CODEC) as client:
        print("sum", await (await client.start(Sum)).result())
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ('if __name__ == "__main__":\n    asyncio.run(main())', "sum 14"),
        ("asyncio.run(main())", "Start the worker under"),
    ],
)
async def test_an_activity_in_a_script_needs_a_main_guard(space, ending, expected):
    space.write("script", SCRIPT + ending)
    script = space.launch([sys.executable, "script.py"], space.folder, space.env())
    await script.exited()
    assert expected in script.log
