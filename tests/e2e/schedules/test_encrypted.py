from datetime import timedelta

from tests.e2e.schedules.jobs import Job
from tests.space import until


class Reversing:
    def encode(self, data):
        return data[::-1]

    decode = encode


async def test_a_schedules_arguments_are_encrypted_and_a_trigger_needs_no_key(space, client):
    sealing = {"payload_codec": Reversing()}
    async with space.client(**sealing) as keyed:
        await keyed.schedules.create("job", Job, 0.0123456, every=3600)
        assert (await keyed.schedules.describe("job")).args == [0.0123456]
        assert (await client.schedules.describe("job")).args == ["(sealed)"]
        await client.schedules.trigger("job")
        await space.sql("UPDATE driftway.clock SET skew = $1", timedelta(hours=1))
        async with space.worker(Job, **sealing):
            await until(lambda: space.sql("SELECT FROM driftway.schedules WHERE started = 2"))
            for run in await keyed.list(attributes={"schedule": "job"}):
                await keyed.run(run.id).result()
                assert (await keyed.run(run.id).describe()).args == [0.0123456]

        delayed = await keyed.start(Job, 0.0123456, delay=3600)
        await delayed.cancel("Because of 0123456")
        found = await delayed.describe()
        assert (found.status, found.unread_messages[0].args) == (
            "cancelled",
            ["Because of 0123456"],
        )
    for table in ("schedules", "runs", "history", "inbox", "attributes"):
        rows = await space.sql(f"SELECT t::text FROM driftway.{table} t")
        assert rows and "0123456" not in str(rows)
