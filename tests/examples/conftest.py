import pytest


@pytest.fixture(scope="session")
def workflow_servers(shared_servers):
    """Gives the plugin's `workflow_env` the suite's servers."""
    return shared_servers
