import asyncio

import pytest

from driftway.cli import dispatch
from tests.cli.support import Outcome, install_shop
from tests.space import Space


@pytest.fixture(scope="package")
def shop(shared_servers, tmp_path_factory):
    """A namespace in which one worker process serves `shop.py`."""
    with Space(shared_servers, tmp_path_factory.mktemp("shop")) as space:
        asyncio.run(space.spawn(install_shop(space.folder)))
        yield space


@pytest.fixture
def bare_dw(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, which saves starting Python. No servers are set."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        status = dispatch.run(args)
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def dw(bare_dw, shop, monkeypatch):
    for name, value in shop.env().items():
        monkeypatch.setenv(name, value)
    return bare_dw
