"""Fixtures for pytest, which finds them by itself once Driftway is installed.

pytest loads this in unrelated projects too, so the engine is imported only by a fixture in use.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import pytest

from driftway import testing

if TYPE_CHECKING:
    from driftway.devserver import ServerUrls
    from driftway.testing import WorkflowEnvironment


class _Servers:
    @pytest.fixture(scope="session")
    @staticmethod
    def workflow_servers() -> "ServerUrls":
        """The Postgres and Redis that test environments use."""
        from driftway.testing.servers import shared_servers

        return shared_servers()


class _Environment:
    @pytest.fixture
    def workflow_env(
        self, request: pytest.FixtureRequest, workflow_servers: "ServerUrls"
    ) -> "WorkflowEnvironment":
        """An empty namespace. Give it code with `await workflow_env.deploy(module)`."""
        # Set up first and so undone last: the replay check must see the code as the test ran it.
        request.getfixturevalue("monkeypatch")
        # It must live on the test's event loop, so it comes from the plugin that runs the test.
        runner = "asyncio" if request.node.get_closest_marker("asyncio") else "anyio"
        environment: WorkflowEnvironment = request.getfixturevalue(f"_driftway_env_{runner}")
        return environment


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """Runs as this plugin is loaded. Later plugins' fixtures win anyway; earlier ones' must too."""
    earlier = pluginmanager.get_plugins()
    for name, fixture in (("workflow_servers", _Servers), ("workflow_env", _Environment)):
        if not any(hasattr(plugin, name) for plugin in earlier):
            pluginmanager.register(fixture(), f"driftway-{name}")


@pytest.fixture
async def _driftway_env_anyio(
    workflow_servers: "ServerUrls",
) -> AsyncIterator["WorkflowEnvironment"]:
    async with testing.WorkflowEnvironment(servers=workflow_servers) as environment:
        yield environment


with contextlib.suppress(ImportError):
    import pytest_asyncio

    @pytest_asyncio.fixture
    async def _driftway_env_asyncio(
        workflow_servers: "ServerUrls",
    ) -> AsyncIterator["WorkflowEnvironment"]:
        async with testing.WorkflowEnvironment(servers=workflow_servers) as environment:
            yield environment
