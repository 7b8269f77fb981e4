import pytest

from tests.e2e.actions import flows
from tests.space import Space


@pytest.fixture(scope="module")
async def space(shared_servers, tmp_path_factory):
    """One namespace and one worker for a module's tests."""
    with Space(shared_servers, tmp_path_factory.mktemp("actions")) as space:
        async with space.worker(*flows.EVERYTHING):
            yield space


@pytest.fixture
async def client(space):
    async with space.client() as client:
        yield client


@pytest.fixture(autouse=True)
def _nothing_broken():
    for state in (flows.CALLS, flows.BROKEN, flows.HELD):
        state.clear()
