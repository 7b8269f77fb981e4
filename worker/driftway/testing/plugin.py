"""The pytest plugin, with the fixtures `workflow_env`, `workflow_servers` and `django_workflows`.

pytest loads it in every project once Driftway is installed, so the engine is imported only when a
test uses one of the fixtures.
"""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import pytest

from driftway import testing

if TYPE_CHECKING:
    from driftway.devserver import ServerUrls
    from driftway.testing import WorkflowEnvironment
    from driftway.testing.django import DjangoWorkflows


@pytest.fixture
def django_workflows(db: None, workflow_servers: "ServerUrls") -> Iterator["DjangoWorkflows"]:
    """An empty namespace that serves the installed Django apps. It needs pytest-django."""
    from driftway.testing.django import DjangoWorkflows

    with DjangoWorkflows(servers=workflow_servers) as workflows:
        yield workflows


class _ServersFixture:
    @pytest.fixture(scope="session")
    @staticmethod
    def workflow_servers() -> "ServerUrls":
        """The Postgres and Redis that test environments use."""
        from driftway.testing.servers import shared_servers

        return shared_servers()


class _EnvironmentFixture:
    @pytest.fixture
    def workflow_env(
        self, request: pytest.FixtureRequest, workflow_servers: "ServerUrls"
    ) -> "WorkflowEnvironment":
        """An empty namespace. Give it code with `await workflow_env.deploy(module)`."""
        # Set up `monkeypatch` first so that it is undone last: the replay check must see the code
        # as the test ran it.
        request.getfixturevalue("monkeypatch")
        # The environment must use the test's event loop, so take it from the async plugin that runs
        # the test.
        runner = "asyncio" if request.node.get_closest_marker("asyncio") else "anyio"
        environment: WorkflowEnvironment = request.getfixturevalue(f"_driftway_env_{runner}")
        return environment


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """Register each fixture, unless a plugin that was loaded earlier has one of that name.

    pytest calls this hook as it loads this plugin. A later plugin's fixture overrides ours anyway.
    """
    earlier = pluginmanager.get_plugins()
    for name, fixture in (
        ("workflow_servers", _ServersFixture),
        ("workflow_env", _EnvironmentFixture),
    ):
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
