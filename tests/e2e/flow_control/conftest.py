import pytest

from driftway.worker import poller
from tests.examples.conftest import workflow_servers

__all__ = ["workflow_servers"]


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "effects")


@pytest.fixture
def no_polls(monkeypatch):
    """Work in this process moves only if something wakes it, or else the test times out."""
    monkeypatch.setattr(poller, "SWEEP_SECONDS", 3600)
