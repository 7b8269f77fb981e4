import pytest

from driftway.client import RunFailedError
from driftway.testing import replay
from tests.space import until


async def failed(client, workflow, *args, **options):
    run = await client.start(workflow, *args, **options)
    with pytest.raises(RunFailedError):
        await run.result(30)
    return run


async def described(run, condition):
    async def check():
        found = await run.describe()
        return found if condition(found) else None

    return await until(check)


async def retrying(run):
    return await described(run, lambda d: [a.state for a in d.pending_activities] == ["retrying"])


async def blocked(run):
    return await described(run, lambda found: found.status == "blocked")


async def assert_replays(run, workflow):
    replay(await run.export(), workflow)


async def skip(space, seconds):
    await space.sql("UPDATE driftway.clock SET skew = skew + make_interval(secs => $1)", seconds)
