import pytest

from driftway.worker import poller
from tests.examples.conftest import workflow_servers

__all__ = ["workflow_servers"]


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "effects")


@pytest.fixture
def no_polls(monkeypatch):
    """Turn off periodic sweeps, so that the test times out unless a notification arrives."""
    monkeypatch.setattr(poller, "SWEEP_SECONDS", 3600)
