import pytest

from tests.e2e.deployments.setups import new_site


@pytest.fixture
def site():
    with new_site() as site:
        yield site
