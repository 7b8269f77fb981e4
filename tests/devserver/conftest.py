import tempfile
from pathlib import Path

import pytest

from driftway.devserver import binaries


@pytest.fixture
def open_folder():
    """A folder that every user can enter, unlike tmp_path, with a space in its name."""
    with tempfile.TemporaryDirectory(prefix="my project ", dir="/tmp") as name:
        folder = Path(name).resolve()
        folder.chmod(0o755)
        yield folder


@pytest.fixture
def nothing_installed(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(binaries, "DEBIAN_POSTGRES", tmp_path)


@pytest.fixture
def empty_cache(monkeypatch, open_folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(open_folder))
    return open_folder / "driftway"
