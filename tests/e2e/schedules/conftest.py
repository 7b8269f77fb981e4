import pytest

from driftway.testing import WorkflowEnvironment
from tests.e2e.schedules import jobs


@pytest.fixture
async def env(shared_servers):
    async with WorkflowEnvironment(jobs, servers=shared_servers) as env:
        yield env
