import asyncio
import shutil
from pathlib import Path

import pytest

from tests.console.support import serving
from tests.space import Space


@pytest.fixture(scope="module")
def served_space(shared_servers, tmp_path_factory):
    """A namespace in which a worker process of build-a serves `flows.py`."""
    with Space(shared_servers, tmp_path_factory.mktemp("console")) as space:
        shutil.copy(Path(__file__).with_name("flows.py"), space.folder)
        asyncio.run(space.spawn("flows", marker="build-a"))
        yield space


@pytest.fixture(scope="module")
def web(served_space):
    with serving(served_space) as web:
        yield web


@pytest.fixture
async def client(served_space):
    async with served_space.client() as client:
        yield client
