import asyncio
from pathlib import Path

import pytest

from driftway.client import (
    ActivityClosedError,
    PayloadError,
    RunFailedError,
    SyncClient,
    UsageError,
)
from driftway.client.client import connector_of
from driftway.model.tokens import token_of
from driftway.testing import replay
from driftway.worker import session
from driftway.workflow import ApplicationError
from tests.e2e.flow_control import jobs
from tests.e2e.flow_control.jobs import Ask, entries
from tests.e2e.plugins.keys import NEW
from tests.space import until

WAITING = "SELECT FROM driftway.tasks WHERE lapses_at IS NOT NULL AND worker IS NULL"


async def token_in(log):
    return (await until(lambda: entries(log)))[0][2]


@pytest.fixture
async def env(workflow_env):
    await workflow_env.deploy(Ask)
    return workflow_env


async def test_an_activity_waits_with_no_worker_and_one_outcome_is_recorded(space, client, log):
    await client.set_limits("default", concurrency=1)
    async with space.worker(jobs):
        run = await client.start(Ask, log)
        await until(lambda: space.sql(WAITING))
        await (await client.start(jobs.Batch, f"{log}2", ["-"], 0)).result(
            20
        )  # It holds no permit.
    token = await token_in(log)
    answers = await asyncio.gather(
        *(client.complete_activity(token, n, message_id=f"m{n}") for n in range(5)),
        return_exceptions=True,
    )
    [winner] = [n for n, answer in enumerate(answers) if answer is None]
    assert {type(answer) for answer in answers} == {type(None), ActivityClosedError}
    await client.complete_activity(f" {token.upper()}\n", 99, message_id=f"m{winner}")
    async with space.worker(jobs):
        assert await run.result() == winner
    assert len(entries(log)) == 1
    replay(await run.export(), Ask)


@pytest.mark.parametrize("mode", ["stay", "race"])
async def test_a_completion_before_the_function_ends_is_the_outcome(
    space, client, log, mode, monkeypatch
):
    monkeypatch.setattr(session, "RECONCILE_SECONDS", 3600)
    async with space.worker(jobs):
        run = await client.start(Ask, log, mode)
        token = await token_in(log)
        async with space.client() as other:
            if mode == "race":  # With no notification, the function returns its own result.
                monkeypatch.setattr(
                    connector_of(other).connection(), "notify", lambda notifications: None
                )
            await other.complete_activity(token, 7)
        Path(f"{log}.go").touch()
        assert await run.result(20) == 7


async def test_heartbeats_postpone_a_timeout_and_a_retry_has_their_progress(env, log):
    run = await env.client.start(Ask, log, "later", {"heartbeat_timeout": 600, "timeout": 2000})
    await env.sleep(400)
    token = await token_in(log)
    await env.client.heartbeat_activity(token, "half")
    await env.sleep(400)
    assert len(entries(log)) == 1
    await env.sleep(300)
    assert [entry[2:5] for entry in entries(log)] == [(token, "1", "None"), (token, "2", "half")]
    for _ in range(4):
        await env.client.heartbeat_activity(token)
        await env.sleep(450)
    with pytest.raises(RunFailedError, match=r"after 2 attempts.*Its timeout passed"):
        await run.result()
    with pytest.raises(ActivityClosedError):
        await env.client.complete_activity(token, 1)


async def test_a_total_timeout_a_cancel_a_failure_and_an_ill_typed_result_each_end_the_wait(
    env, log
):
    client, logs = env.client, [f"{log}{n}" for n in range(4)]
    late = await client.start(Ask, logs[0], "later", {"total_timeout": 600})
    cancelled, failed, misfit = [await client.start(Ask, each) for each in logs[1:]]
    await env.sleep(0)
    tokens = [await token_in(each) for each in logs]
    await cancelled.cancel()
    await client.fail_activity(tokens[2], ApplicationError("No", type="Refused"))
    with pytest.raises(PayloadError, match=r"No known build of Ask.*the result is not int"):
        await client.complete_activity(tokens[3], "seven")
    await client.fail_activity(tokens[3], "Unreadable")
    causes = {
        late: "total_timeout passed",
        cancelled: "cancelled",
        failed: "Refused: No",
        misfit: "Unreadable",
    }
    for token, (run, cause) in zip(tokens, causes.items(), strict=True):
        with pytest.raises(RunFailedError, match=cause):
            await run.result()
        with pytest.raises(ActivityClosedError):
            await client.heartbeat_activity(token)
    assert [len(entries(each)) for each in logs] == [1] * 4
    replay(await misfit.export(), Ask)


async def test_a_token_cannot_be_made_from_the_key_and_works_from_dw(space, client, log):
    async with space.worker(jobs):
        run = await client.start(Ask, log)
        token, key = await token_in(log), entries(log)[0][-1]
        other_step = token.replace(key.replace(":", "_"), key.replace(":", "_1"))
        for forged in (key, token[:-1], token_of(b"", key), other_step, "é", None):
            with pytest.raises(UsageError):
                await client.complete_activity(forged, 1)
        with SyncClient(**space.options) as blocking:
            await asyncio.to_thread(blocking.heartbeat_activity, token)
        done = await asyncio.to_thread(space.dw, "activity:complete", token, "-5")
        assert done.returncode == 0, done.stderr
        assert await run.result() == -5
    assert token.rpartition("_")[2] not in (await run.export()).to_json().decode()


async def test_payloads_sent_with_a_token_are_encrypted(space, client, log):
    stored = "SELECT progress FROM driftway.tasks UNION ALL SELECT body FROM driftway.inbox"
    async with space.client(payload_codec=NEW) as sealed:
        async with space.worker(jobs, payload_codec=NEW):
            runs = [await sealed.start(Ask, f"{log}{n}") for n in range(3)]
            await until(lambda: space.sql(f"{WAITING} OFFSET 2"))
        tokens = [await token_in(f"{log}{n}") for n in range(3)]
        await sealed.complete_activity(tokens[0], 918273645)
        await sealed.fail_activity(tokens[1], "918273645")
        await sealed.heartbeat_activity(tokens[2], 918273645)
        texts = [text for (text,) in await space.sql(stored)]
        assert ["sealed" in text and "918273645" not in text for text in texts] == [True] * 3
        async with space.worker(jobs, payload_codec=NEW):
            assert await runs[0].result() == 918273645
