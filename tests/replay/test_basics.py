"""Activities, results and failures in the simplest runs."""

import asyncio
from dataclasses import dataclass

import pytest

from driftway.model import events as ev
from driftway.model.errors import UsageError
from driftway.workflow import (
    ActivityError,
    ApplicationError,
    Saga,
    Workflow,
    activity,
    get_version,
    patched,
    query,
    signal,
    wait_condition,
)
from tests.replay.driver import START, signal_of
from tests.replay.support import block_of, line_at, undo, work

WEEK = 7 * 86400


@dataclass
class Slot:
    number: int


@activity
async def reserve(title: str) -> Slot: ...


class Approval(Workflow):
    def __init__(self):
        self.decision = None

    @signal
    def decide(self, decision: bool):
        self.decision = decision

    @query
    def status(self) -> str:
        return "waiting" if self.decision is None else "decided"

    async def handle(self, title: str) -> str:
        async with Saga() as saga:
            saga.undo(undo, title)
            slot = await reserve(title)
            async with asyncio.timeout(WEEK):
                await wait_condition(lambda: self.decision is not None)
            if not self.decision:
                raise ApplicationError("Refused")
            return await work(slot.number)


@pytest.fixture
def waiting(start):
    run = start(Approval, "paper")
    run.complete("reserve", result={"number": 4})
    return run


def test_run_goes_from_step_to_step_with_typed_results(waiting):
    assert waiting.query("status") == "waiting"
    waiting.signal("decide", True)
    assert waiting.query("status") == "decided"
    waiting.complete("work", result="published")
    assert waiting.called == ["reserve paper", "work 4"]
    assert waiting.result == "published"
    assert waiting.query("status") == "decided"


def test_signal_that_beats_the_deadline_cancels_its_timer(waiting):
    assert waiting.wake_at == START + WEEK
    assert ev.TimerCancelled(2) in waiting.signal("decide", True)
    assert waiting.wake_at is None
    assert waiting.wait(2 * WEEK) == []


def test_signal_that_was_waiting_beats_a_deadline_in_the_same_turn(waiting):
    waiting.now += 2 * WEEK
    waiting.signal("decide", True)
    assert waiting.waiting == ["work 4"]
    assert not waiting.of(ev.TimerFired)


def test_deadline_fails_the_run_after_its_undo(waiting):
    assert waiting.wait(WEEK - 1) == []
    waiting.wait(1)
    assert (waiting.waiting, waiting.closing) == (["undo paper"], None)
    assert waiting.finish().closing.failure.type == "TimeoutError"


def test_cancel_closes_the_run_after_its_undo(waiting):
    waiting.cancel("withdrawn")
    assert waiting.waiting == ["undo paper"]
    assert waiting.finish().closing == ev.WorkflowCancelled("withdrawn")


def test_application_error_fails_the_run(waiting):
    waiting.signal("decide", False)
    assert str(waiting.finish().closing.failure) == "ApplicationError: Refused"


def test_signal_may_come_with_the_start(start):
    run = start(Approval, "paper", carried=[signal_of("decide", True)])
    run.complete("reserve", result={"number": 4})
    assert run.waiting == ["work 4"]


def test_unknown_query_names_those_that_there_are(waiting):
    with pytest.raises(UsageError, match=r"no query named 'state'\. It has: status"):
        waiting.query("state")


def test_outcome_that_comes_twice_is_recorded_once(start):
    run = start(Approval, "paper")
    outcome = run.result_of("reserve", result={"number": 4})
    run.turn(outcome, outcome)
    assert run.turn(outcome) == []
    assert len(run.of(ev.ActivityCompleted)) == 1


def test_failed_activity_can_be_caught_and_otherwise_fails_the_run(start):
    class Twice(Workflow):
        async def handle(self):
            try:
                await work("first")
            except ActivityError as error:
                await work(f"{error.activity} {error.cause.type}")

    run = start(Twice)
    run.fail("work")
    assert run.waiting == ["work work OSError"]
    run.fail("work")
    assert run.closing.failure.type == "ActivityError"
    assert run.closing.failure.cause.type == "OSError"


def test_bug_blocks_the_run_at_its_line_and_undoes_nothing(start):
    class Buggy(Workflow):
        async def handle(self):
            async with Saga() as saga:
                saga.undo(undo, "a")
                return (await work("a"))["missing"]

    run = start(Buggy)
    block = block_of(run.complete, "work", result={})
    assert block.error == "KeyError"
    assert line_at(block) == 'return (await work("a"))["missing"]'
    assert run.waiting == ["work a"]
    run.complete("work", result={"missing": 1})
    assert run.result == 1


def test_result_that_no_longer_fits_its_type_blocks_at_the_await(start):
    block = block_of(start(Approval, "paper").complete, "reserve", result={"no": 4})
    assert (block.error, line_at(block)) == ("PayloadError", "slot = await reserve(title)")
    assert "number" in block.message


def test_version_calls_record_markers_and_take_no_step(start):
    class Versioned(Workflow):
        async def handle(self):
            return [patched("a"), get_version("b", -1, 2), await work("x")]

    run = start(Versioned)
    assert run.markers == {"a": 1, "b": 2}
    assert run.step("work") == 1
    assert run.finish().result == [True, 2, None]


async def test_turn_can_be_taken_from_inside_a_task_of_another_loop(start):
    mine = asyncio.current_task()
    run = start(Approval, "paper")
    assert asyncio.current_task() is mine
    await asyncio.sleep(0)
    run.cancel()
    assert run.finish().closing == ev.WorkflowCancelled()
