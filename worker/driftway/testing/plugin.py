"""Fixtures for pytest, which finds them by itself once Driftway is installed."""

from collections.abc import AsyncIterator

import pytest

from driftway.local import ServerUrls
from driftway.testing.environment import WorkflowEnvironment
from driftway.testing.servers import shared_servers


@pytest.fixture(scope="session")
def workflow_servers() -> ServerUrls:
    """The Postgres and Redis that test environments use."""
    return shared_servers()


@pytest.fixture
async def workflow_env(workflow_servers: ServerUrls) -> AsyncIterator[WorkflowEnvironment]:
    """An empty namespace. Give it code with `await workflow_env.deploy(module)`."""
    async with WorkflowEnvironment(servers=workflow_servers) as environment:
        yield environment
