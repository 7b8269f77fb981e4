"""Actions during an outage, with a codec, with large values, and under retention."""

import asyncio
import zlib

import pytest

from driftway.client import PartlyDoneError, SealedError, Tally
from tests.e2e.actions.flows import BROKEN, CALLS, EVERYTHING, HELD, Branches, Shares, Waiting
from tests.e2e.actions.support import blocked, described, retrying
from tests.space import Space, until

pytestmark = pytest.mark.long


class Compressed:
    encode, decode = staticmethod(zlib.compress), staticmethod(zlib.decompress)


async def test_an_action_on_many_runs_that_postgres_interrupts_is_finished_once(own_space):
    await own_space.migrate()
    database, postgres = own_space.database(), own_space.servers.postgres
    async with own_space.client() as client:
        await asyncio.gather(*(client.start(Shares, id=f"run-{n}") for n in range(250)))
        chosen = await client.select(type="Shares")
        # A lock on the last run holds the action in its third transaction until the crash.
        async with database.connection() as holder:
            lock = "BEGIN; SELECT FROM driftway.runs WHERE id = '{}' FOR UPDATE"
            await holder.execute(database.qualify(lock.format(chosen.runs[-1].cursor)))
            pausing = asyncio.create_task(chosen.pause("An incident"))
            waits = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
            await until(lambda: own_space.sql(waits))
            await asyncio.to_thread(postgres.stop, immediate=True)
        await database.close()
        with pytest.raises(PartlyDoneError, match="at least 200 of 250 runs") as stopped:
            await pausing
        await asyncio.to_thread(postgres.start)

        assert len(await client.list(paused=True, limit=300)) == 200
        await client.run(chosen.runs[0].id).resume()
        again = chosen.acting_as(None, request_id=stopped.value.request_id)
        assert await again.pause("An incident") == Tally(done=250, skipped=0)
        assert len(await client.list(paused=True, limit=300)) == 249
    logged = (
        "SELECT count(*), count(DISTINCT run_id) FROM driftway.action_log WHERE action = 'pause'"
    )
    assert await own_space.sql(logged) == [(250, 250)]


async def test_actions_store_no_plaintext_keep_large_values_and_are_pruned(
    shared_servers, tmp_path
):
    codec, large = {"payload_codec": Compressed()}, "secret" * 500_000
    with Space(shared_servers, tmp_path) as space:
        async with space.worker(*EVERYTHING, **codec), space.client(**codec) as client:
            BROKEN.update({"a", "x", "zero"})
            HELD.add("b")
            branches = await client.start(Branches, [["a"], ["b", large]], id="branches")
            await described(branches, lambda d: "ActivityFailed" in [x.type for x in d.timeline])
            HELD.clear()
            await described(branches, lambda found: found.status == "failed")
            BROKEN.remove("a")
            await branches.retry("A secret reason")
            assert await branches.result(30) == [["a"], ["b", large]]
            assert CALLS.count(large) == 1

            waiting = await client.start(Waiting, "x")
            await retrying(waiting)
            await waiting.retry_step(1, args=[large])
            assert await waiting.result(30) == large

            shares = await client.start(Shares)
            await shares.signal(Shares.divide, 0)
            await blocked(shares)
            await shares.set_aside_message()
            assert (await shares.describe()).set_aside_messages[0].args == [0]

            for table in ("action_log", "set_aside_messages", "history"):
                found = f"SELECT FROM driftway.{table} t WHERE t::text LIKE '%secret%'"
                assert await space.sql(found) == []
            async with space.client() as keyless:
                [entry] = (await keyless.run("branches").describe()).actions
                assert (entry.action, entry.reason) == ("retry", "(sealed)")
                with pytest.raises(SealedError):
                    await keyless.run(shares.id).pause("A secret reason")
                assert not (await shares.describe()).paused

            await shares.terminate()
            await client.admin.prune(0)
            for table in ("action_log", "set_aside_messages"):
                assert await space.sql(f"SELECT FROM driftway.{table}") == []
