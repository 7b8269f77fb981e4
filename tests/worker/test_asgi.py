"""A worker in an ASGI application's lifespan."""

import asyncio
import signal

import pytest

from driftway.model.errors import SchemaError
from driftway.worker import worker_lifespan
from driftway.workflow import activity, current_activity
from tests.space import until

STARTED = []


@activity
async def finish_in_the_drain() -> str:
    STARTED.append(current_activity().workflow_id)
    await current_activity().wait_for_drain()
    await asyncio.sleep(0.05)
    return "kept"


def lifespan_in(space, **options):
    settings = space.client().settings.keywords()
    return worker_lifespan(finish_in_the_drain, **settings, **options)(None)


async def test_it_drains_at_shutdown_and_leaves_the_signals_alone(space, client):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    async with lifespan_in(space) as state:
        await state["driftway"].start(finish_in_the_drain, id="drained")
        await until(lambda: "drained" in STARTED)
        assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert await client.run("drained").result(timeout=10) == "kept"


async def test_a_worker_that_cannot_start_stops_the_application(space):
    with pytest.raises(SchemaError):
        async with lifespan_in(space, migrate=False):
            pytest.fail("The application started.")


@pytest.mark.long
async def test_a_worker_that_fails_is_logged_and_started_again(space, client, caplog):
    async with lifespan_in(space) as state:
        worker = state["driftway_worker"]
        await space.sql("ALTER TABLE driftway.workers RENAME TO hidden")
        await until(lambda: "The worker has failed" in caplog.text)
        assert not worker.metrics().ready
        await space.sql("ALTER TABLE driftway.hidden RENAME TO workers")
        await until(lambda: worker.metrics().ready)
