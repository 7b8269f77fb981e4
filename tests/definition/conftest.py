import importlib
import itertools
import sys
import textwrap
from pathlib import Path

import pytest

from driftway.definition import define

PRELUDE = "from driftway.workflow import *; import asyncio\n"


class Projects:
    """Writes small projects to disk, each in a new folder, and imports them afresh."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self._monkeypatch = monkeypatch
        self._count = itertools.count()

    def write(self, files):
        """Make a project the current folder. Text gets a one-line prelude; bytes go as they are."""
        self.forget()
        folder = self.root / f"project{next(self._count)}"
        folder.mkdir()
        for name, text in ({"app.py": files} if isinstance(files, str | bytes) else files).items():
            if isinstance(text, str):
                text = (PRELUDE + textwrap.dedent(text).lstrip("\n")).encode()
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)
        self._monkeypatch.chdir(folder)
        return folder

    def load(self, files, module="app"):
        sys.path.insert(0, str(self.write(files)))
        importlib.invalidate_caches()
        return importlib.import_module(module)

    def define(self, files, module="app"):
        """The definition of the project's workflow `W`."""
        return define(self.load(files, module).W)

    def forget(self):
        inside = str(self.root)
        stale = [name for name, module in list(sys.modules.items()) if inside in _origin(module)]
        for name in stale:
            del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(self.root)]


def _origin(module):
    namespace = getattr(module, "__dict__", {})
    return str(namespace.get("__file__") or namespace.get("__path__"))


@pytest.fixture
def projects(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    projects = Projects(tmp_path, monkeypatch)
    yield projects
    projects.forget()
