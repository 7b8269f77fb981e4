"""Activities whose code does not stop when their attempt times out."""

import threading

from driftway.model.config.settings import load_settings
from driftway.monitoring.doctor import examine
from driftway.worker.metrics import Meter
from driftway.workflow import Retry, Workflow, activity
from tests.space import until

RELEASE = threading.Event()


@activity(timeout=0.05, retry=Retry(max_attempts=1))
def hang() -> None:
    RELEASE.wait()


@activity
def plain() -> str:
    return "done"


class Hang(Workflow):
    async def handle(self) -> None:
        await hang()


class Plain(Workflow):
    async def handle(self) -> str:
        return await plain()


async def test_a_hung_thread_gets_a_spare_slot_and_is_reported_until_it_returns(space, client):
    async def reported():
        findings = await examine(load_settings(**space.options))
        return [each.detail for each in findings if each.check == "hung activities"]

    async def recovered():
        return not await reported()

    options = {"thread_slots": 1, "heartbeat_ttl": 1, "meter": Meter()}
    async with space.worker(Hang, Plain, hang, plain, **options) as worker:
        try:
            await client.start(Hang)
            [detail] = await until(reported)
            assert detail.endswith(": hang.")
            assert await (await client.start(Plain)).result(timeout=30) == "done"
            assert [pool.exhausted for pool in worker.metrics().slots] == [True]
        finally:
            RELEASE.set()
        await until(recovered)
        assert [pool.exhausted for pool in worker.metrics().slots] == [False]
