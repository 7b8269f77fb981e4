"""The same actions through `dw`, the HTTP API and `SyncClient`."""

import asyncio
import json
from functools import partial

import httpx
import pytest

from driftway.api import Api
from driftway.client import SyncClient
from tests.api.support import TOKEN, bearer
from tests.e2e.actions.flows import BROKEN, Booking, Shares, Steps, Waiting
from tests.e2e.actions.support import blocked, failed, retrying

pytestmark = pytest.mark.long


@pytest.fixture
def dw(space, dw_in):
    return partial(asyncio.to_thread, dw_in, space)


async def test_dw_acts_on_one_run_and_by_filter(client, dw):
    BROKEN.update({"charge", "x", "zero"})
    booking = await failed(client, Booking, id="booking")
    waiting = [await client.start(Waiting, "x", id=f"dw-{n}") for n in range(3)]
    shares = await client.signal_with_start(Shares, id="s", signal=Shares.divide, signal_args=[0])
    for run in waiting:
        await retrying(run)
    await blocked(shares)
    BROKEN.remove("charge")

    retried = await dw("workflow:retry", "booking", "--operator", "ada", "--reason", "It is back")
    assert "Undo or clean-up steps had already run: step 4 (work)" in retried.out
    assert await booking.result(30) == "charge"
    described = (await dw("workflow:describe", "booking")).out
    assert "ada: The run goes on from step 3" in described and "Reason: It is back" in described

    repair = await dw("batch:repair", "--id-prefix", "dw-", "--status", "running", "--yes")
    assert "Skipped 3 runs, such as dw-2: It is not blocked" in repair.err
    assert "3 done" in (await dw("batch:pause", "--id-prefix", "dw-", "--yes")).out
    assert "running, paused" in (await dw("workflow:describe", "dw-0")).out
    assert (await dw("step:retry", "dw-0", "1", '"y"', "--kwargs", '{"times": 3}')).status == 0
    assert (await dw("step:fail", "dw-1", "stubborn", "No", "--error-type", "Gone")).status == 0
    rest = await dw("batch:step-complete", "stubborn", '"z"', "--id", "dw-2", "--yes", "--json")
    assert json.loads(rest.out)["done"] == 1
    assert "3 done" in (await dw("batch:resume", "--yes")).out
    assert [await run.result(30) for run in waiting] == ["yyy", "Gone: No", "z"]

    assert "Set aside the signal divide" in (await dw("message:set-aside", "s")).out
    assert "Discarded the signal divide" in (await dw("message:discard", "s")).out
    refused = await dw("message:restore", "s")
    assert refused.status and "no signal or update that is set aside" in refused.err


async def test_the_http_api_acts_on_one_run_and_by_filter(client):
    BROKEN.add("x")
    runs = [await client.start(Waiting, "x", id=f"api-{n}") for n in range(2)]
    steps = await failed(client, Steps, ["x"], id="steps")
    for run in runs:
        await retrying(run)
    BROKEN.clear()
    transport = httpx.ASGITransport(Api(client, token=TOKEN))
    options = {"base_url": "http://api/api/v1", "headers": bearer(TOKEN)}
    async with httpx.AsyncClient(transport=transport, **options) as api:
        body, key = {"operator": "ada"}, {"idempotency-key": "k"}
        for repeated in (False, True):
            answer = await api.post("/runs/steps/retry", json=body, headers=key)
            assert answer.json()["repeated"] is repeated
        refused = await api.post("/runs/api-0/resume")
        assert (refused.status_code, refused.json()["type"]) == (409, "urn:driftway:action-refused")
        assert (await api.post("/batch/pause")).status_code == 400
        await api.post("/runs/api-0/retry-step", json={"step": 1, "args": ["y"]})
        answer = await api.post("/batch/complete-step?id=api-1", json={"step": 1, "result": "z"})
        assert answer.json()["done"] == 1
    assert [await run.result(30) for run in (*runs, steps)] == ["y", "z", ["x"]]
    assert [entry.operator for entry in (await steps.describe()).actions] == ["ada (api)"]


async def test_the_sync_client_acts_on_one_run_and_by_filter(client, space):
    run = await client.start(Shares, id="sync")

    def script():
        with SyncClient(**space.options) as sync:
            assert sync.run("sync").acting_as("ada").pause().summary == "Paused the run."
            assert sync.select(id="sync").acting_as("bo").resume().done == 1

    await asyncio.to_thread(script)
    assert [entry.operator for entry in (await run.describe()).actions] == ["bo", "ada"]
