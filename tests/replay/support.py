"""Activities that tests schedule, and ways to load code and to read a block."""

import importlib.util
import itertools
import linecache
import sys

from driftway.replay import Blocked
from driftway.workflow import activity

_modules = itertools.count()


@activity
async def work(label): ...


@activity
async def undo(label): ...


def block_of(action, *args, **keywords):
    """The block that a turn ends in."""
    try:
        action(*args, **keywords)
    except Blocked as blocked:
        return blocked.block
    raise AssertionError("The run did not block.")


def line_at(block):
    """The source line that a block points to."""
    path, _, line = block.location.rpartition(":")
    linecache.checkcache(path)
    return linecache.getline(path, int(line)).strip()


def load_module(folder, source):
    path = folder / f"generated_{next(_modules)}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
