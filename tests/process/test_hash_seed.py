"""Every process that runs a namespace's workflow code has the same, hidden, hash seed."""

import subprocess

import pytest

from tests.space import DW, Space

pytestmark = pytest.mark.anyio

PROBE = """
import os
{}
from driftway.workflow import Workflow

print(hash("driftway"), os.environ.get("PYTHONHASHSEED"), file=open("loads", "a"))

class Idle(Workflow):
    async def handle(self) -> None: ...
"""


@pytest.fixture(autouse=True)
def _no_seed_of_the_developers(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def loads(space):
    """For each import of the app since the last look: a hash, and the seed that it could see."""
    file = space.folder / "loads"
    lines = file.read_text().splitlines()
    file.unlink()
    return [tuple(line.split()) for line in lines]


async def test_a_namespace_has_one_hidden_hash_seed(space, shared_servers):
    def patches(where, *flags, app="probe", **variables):
        command = [DW[0], *flags, *DW[1:], "patches", app]
        subprocess.run(command, cwd=space.folder, env=where.env() | variables, check=True)
        return loads(space)

    worker = await space.spawn(space.write("probe", PROBE.format("")), "--processes", "2")
    await worker.ready(2)
    await worker.stop()
    [(ours, visible), second] = loads(space)
    assert visible == "None" and second == (ours, visible)
    assert patches(space, "-I") == [(ours, "None")]
    [(chosen, visible)] = patches(space, PYTHONHASHSEED="7")
    assert chosen != ours and visible == "7"

    with Space(shared_servers, space.folder) as other:
        await other.migrate()
        moving = PROBE.format(f"os.environ['DW_NAMESPACE'] = {space.namespace!r}")
        (theirs, _), (then, _) = patches(other, app=space.write("moving", moving))
        assert theirs != ours == then
