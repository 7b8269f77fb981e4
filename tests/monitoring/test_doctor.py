import asyncio
import json

import pytest

from driftway.workflow import Workflow

pytestmark = pytest.mark.anyio


class Nothing(Workflow):
    async def handle(self) -> None:
        pass


async def test_the_doctor_finds_each_fault_and_names_its_cure(own_space, dw_in):
    space = own_space

    async def examine():
        done = await asyncio.to_thread(dw_in, space, "doctor", "--json")
        found = json.loads(done.out)
        assert all((f["cure"] is None) == (f["status"] == "ok") for f in found)
        return done.status, {f["check"]: f for f in found if f["status"] != "ok"}

    status, faults = await examine()
    assert (status, list(faults)) == (1, ["schema"]) and "db:migrate" in faults["schema"]["cure"]

    async with space.worker(Nothing, compatibility="green"), space.client() as client:
        assert await examine() == (0, {})

        await client.start(Nothing, compatibility="blue")
        with space.redis() as redis:
            redis.config_set("maxmemory-policy", "allkeys-lru")
        await space.sql("ALTER SYSTEM SET fsync = off")
        await space.sql("ALTER ROLE CURRENT_USER SET synchronous_commit = off")
        await space.sql("SELECT pg_reload_conf()")
        while await space.sql("SHOW fsync") != [("off",)]:
            pass
        status, faults = await examine()
    assert status == 1
    assert set(faults) == {"fsync", "synchronous_commit", "markers", "eviction policy"}
    assert "DW_V2_CURRENT_COMPATIBILITY=blue" in faults["markers"]["cure"]

    await asyncio.to_thread(space.servers.postgres.stop)
    done = await asyncio.to_thread(dw_in, space, "doctor")
    assert done.status == 3 and done.out.startswith("UNREACHABLE  postgres")
    assert "Cure: Set maxmemory-policy to noeviction." in done.out
