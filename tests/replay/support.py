"""Activities that tests schedule, and a way to read a block."""

import linecache

from driftway.replay import Blocked
from driftway.workflow import activity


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
