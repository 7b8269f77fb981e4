import asyncio
import shutil
from pathlib import Path

import pytest

from tests.console.support import serving
from tests.space import Space


@pytest.fixture(scope="module")
def desk(shared_servers, tmp_path_factory):
    """A namespace in which a worker process of build-a serves `desk.py`."""
    with Space(shared_servers, tmp_path_factory.mktemp("desk")) as space:
        shutil.copy(Path(__file__).with_name("desk.py"), space.folder)
        asyncio.run(space.spawn("desk", marker="build-a"))
        yield space


@pytest.fixture(scope="module")
def web(desk):
    with serving(desk) as web:
        yield web


@pytest.fixture
async def client(desk):
    async with desk.client() as client:
        yield client
