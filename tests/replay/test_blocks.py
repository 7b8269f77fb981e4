"""Blocking a run never harms the process."""

from driftway.workflow import Workflow
from tests.replay.driver import Run
from tests.replay.support import block_of, line_at, undo, work


class Before(Workflow, name="W"):
    async def handle(self):
        await work(1)


class After(Workflow, name="W"):
    async def handle(self):
        await undo(1)


def test_a_bad_deploy_that_blocks_many_runs_does_not_crash_the_process():
    run = Run(Before)
    run.start()
    for _ in range(3000):
        assert line_at(block_of(run.deploy(After).load)) == "await undo(1)"


def test_a_history_that_starts_twice_is_refused_before_its_code_runs_again():
    run = Run(Before)
    run.start()
    run.rows *= 2
    assert "starts twice" in block_of(run.reload).message
