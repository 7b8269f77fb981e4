import asyncio
import shutil
from pathlib import Path

import pytest

from driftway.console import Access, Console
from driftway.model.config.settings import load_settings
from tests.api.support import SERVICE_TOKEN, TOKEN, bearer, http_client
from tests.space import Space


@pytest.fixture(scope="module")
def url(shared_servers, tmp_path_factory):
    """A console, in a namespace in which a worker process serves `flows.py`."""
    with Space(shared_servers, tmp_path_factory.mktemp("api")) as space:
        shutil.copy(Path(__file__).with_name("flows.py"), space.folder)
        asyncio.run(space.spawn("flows"))
        access = Access(token=TOKEN, service_token=SERVICE_TOKEN)
        with Console(load_settings(**space.options), access, port=0).in_background() as url:
            yield url


@pytest.fixture(scope="module")
def api(url):
    with http_client(f"{url}/api/v1", headers=bearer(TOKEN)) as api:
        yield api
