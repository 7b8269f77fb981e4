"""Fixtures for pytest, which finds them by itself once Driftway is installed."""

import contextlib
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
def workflow_env(
    request: pytest.FixtureRequest, workflow_servers: ServerUrls
) -> WorkflowEnvironment:
    """An empty namespace. Give it code with `await workflow_env.deploy(module)`."""
    # It must live on the test's event loop, so it comes from the plugin that runs the test.
    runner = "asyncio" if request.node.get_closest_marker("asyncio") else "anyio"
    environment: WorkflowEnvironment = request.getfixturevalue(f"_workflow_env_{runner}")
    return environment


@pytest.fixture
async def _workflow_env_anyio(workflow_servers: ServerUrls) -> AsyncIterator[WorkflowEnvironment]:
    async with WorkflowEnvironment(servers=workflow_servers) as environment:
        yield environment


with contextlib.suppress(ImportError):
    import pytest_asyncio

    @pytest_asyncio.fixture
    async def _workflow_env_asyncio(
        workflow_servers: ServerUrls,
    ) -> AsyncIterator[WorkflowEnvironment]:
        async with WorkflowEnvironment(servers=workflow_servers) as environment:
            yield environment
