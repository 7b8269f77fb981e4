"""Sets of routines: installed by hash, used side by side, and dropped once unused."""

import contextlib
import re

import pytest

from driftway.model.errors import SchemaError
from driftway.store import schema
from driftway.store.routines import SQL, RoutineSet, current_routines
from tests.space import until

GRACE = "SELECT extract(epoch FROM driftway.delivery_grace())"
AGE = "UPDATE driftway.routine_sets SET last_used_at = now() - interval '1 year'"
INSTALLED = """
SELECT DISTINCT right(proname, 12) FROM pg_proc
WHERE pronamespace = to_regnamespace($1) AND proname ~ '_[0-9a-f]{12}$'
"""


@pytest.fixture
async def release(space):
    """Make a `Database` of a release that differs from this one only in its delivery grace."""
    async with contextlib.AsyncExitStack() as stack:

        def make(grace):
            script = current_routines().script.replace("'0.5 seconds'", f"'{grace} seconds'")
            database = space.database(routines=RoutineSet(script))
            stack.push_async_callback(database.close)
            return database

        yield make


async def installed(space):
    return {hash for (hash,) in await space.sql(INSTALLED, space.namespace)}


async def test_two_releases_each_call_their_own_routines_with_no_migration(space, release):
    old, new = release(1), release(2)
    await schema.migrate(old)
    with pytest.raises(SchemaError, match=r"routines of this release. Run `dw db:migrate`"):
        await schema.check(new)
    assert await schema.migrate(new) == [f"routines_{new.routines.hash}"]
    assert await schema.migrate(old) == []
    assert [(await database.fetch(GRACE))[0][0] for database in (old, new)] == [1, 2]


async def test_only_unused_routines_are_dropped_and_a_rollback_restores_them(space, release):
    idle, gone, new = release(1), release(2), release(3)
    for database in (new, idle, gone):
        await schema.migrate(database)
    await idle.close()
    await idle.use_routines(renew_every=0.01)
    await space.sql(AGE)
    renewed = "SELECT FROM driftway.routine_sets WHERE last_used_at > now() - interval '1 day'"
    await until(lambda: space.sql(renewed))

    await schema.migrate(new)
    assert await installed(space) == {idle.routines.hash, new.routines.hash}
    # The public function called the set that is gone.
    assert await space.sql('SELECT * FROM driftway."demand"()') == []
    with pytest.raises(SchemaError, match="dw db:migrate"):
        await gone.fetch(GRACE)
    await schema.migrate(gone)
    assert (await gone.fetch(GRACE))[0][0] == 2


async def test_a_role_that_may_only_read_keeps_its_grants_and_its_routines(space, release):
    old, new, role = release(1), release(2), f"reader_{space.namespace}"
    await space.sql(f"CREATE ROLE {role}")
    await schema.migrate(old)
    for grant in (
        "REVOKE ALL ON ALL FUNCTIONS IN SCHEMA {} FROM PUBLIC",
        f"GRANT USAGE ON SCHEMA {{}} TO {role}",
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {{}} TO {role}",
        f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA {{}} TO {role}",
    ):
        await space.sql(grant.format(space.namespace))
    await schema.migrate(new)
    await space.sql(f"REVOKE ALL ON ALL FUNCTIONS IN SCHEMA {space.namespace} FROM PUBLIC")
    await space.sql(AGE)

    async with new.transaction() as transaction:
        await transaction.fetch(f"SET LOCAL ROLE {role}")
        assert await transaction.fetch('SELECT * FROM driftway."demand"()') == []
        assert (await transaction.fetch("SELECT driftway.renew_routines()"))[0][0]
    assert await old.fetch("SELECT driftway.unused_routine_sets()") == []


async def test_a_users_own_function_in_the_namespace_is_left_alone(space):
    await space.sql(f"CREATE SCHEMA {space.namespace}")
    await space.sql("CREATE FUNCTION driftway.mine() RETURNS void LANGUAGE plpgsql AS 'BEGIN END'")
    await space.migrate()
    settings = "SELECT proconfig FROM pg_proc WHERE oid = $1::text::regproc"
    assert await space.sql(settings, f"{space.namespace}.mine") == [(None,)]
    [(ours,)] = await space.sql(settings, f"{space.namespace}.lock_runs_{current_routines().hash}")
    assert "enable_seqscan=off" in ours


def test_no_routine_knows_the_shape_of_an_event():
    files = list(SQL.glob("routines/*.sql"))
    assert files
    assert [file.name for file in files if re.search(r"""\{"|'\['""", file.read_text())] == []
