import pytest

from tests.worker import flows


@pytest.fixture(autouse=True)
def _new_worlds():
    flows.WORLDS.clear()


@pytest.fixture
async def worker(space, client, cache):
    async with space.worker(flows, cache=cache) as worker:
        yield worker
