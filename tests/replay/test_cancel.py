"""Cancels, sagas, and the clean-up that a run finishes before it closes."""

import asyncio
import contextlib

import pytest

from driftway.model import events as ev
from driftway.workflow import (
    ActivityError,
    ApplicationError,
    Saga,
    Workflow,
    child,
    signal,
    wait_condition,
)
from tests.replay.support import block_of, undo, work

CANCELLED = ev.WorkflowCancelled()


async def saga_of(labels):
    async with Saga() as saga:
        for label in labels:
            saga.undo(undo, label)
            await work(label)


async def with_finally(label):
    try:
        await work(label)
    finally:
        await undo(label)


class Steps(Workflow):
    async def handle(self, labels):
        await saga_of(labels)


def undone(run):
    return [label.split()[1] for label in run.called if label.startswith("undo")]


@pytest.mark.parametrize("labels", ["a", "ab"])
@pytest.mark.parametrize("order", [1, -1])
def test_result_and_cancel_in_one_turn_undo_the_finished_step(start, labels, order):
    run = start(Steps, labels)
    run.turn(*[run.result_of("work"), ev.CancelRequested()][::order])
    assert run.finish().closing == CANCELLED
    assert undone(run) == list(labels[::-1])


def test_cancel_is_not_missed_when_the_last_result_comes_with_it(start):
    class Last(Workflow):
        async def handle(self):
            try:
                await work("a")
            except asyncio.CancelledError:
                await undo("a")
                raise

    run = start(Last)
    run.turn(run.result_of("work"), ev.CancelRequested())
    assert (run.finish().closing, undone(run)) == (CANCELLED, ["a"])


def test_activity_cancelled_from_two_directions_is_cancelled_once(start):
    class Both(Workflow):
        async def handle(self):
            step = work("a")
            async with asyncio.timeout(5):
                await asyncio.gather(step, step)

    run = start(Both)
    run.now += 5
    run.turn(ev.CancelRequested(), ev.CancelRequested())
    run.stopped("work")
    assert run.of(ev.ActivityCancelRequested) == [ev.ActivityCancelRequested(1)]
    assert run.closing == CANCELLED


class Slow(Workflow):
    async def handle(self, how):
        if how == "saga":
            await saga_of("a")
        elif how == "finally":
            await with_finally("a")
        else:
            try:
                await asyncio.gather(asyncio.sleep(60), work("a"))
            finally:
                await undo("a")


@pytest.mark.parametrize("how", ["saga", "finally", "gather"])
def test_undo_waits_until_the_slow_activity_has_stopped(start, how):
    run = start(Slow, how)
    run.cancel()
    assert (len(run.of(ev.ActivityCancelRequested)), run.waiting) == (1, ["work a"])
    run.stopped("work")
    assert run.waiting == ["undo a"]
    run.cancel()
    assert len(run.of(ev.ActivityCancelRequested)) == 1, "a second cancel interrupts no clean-up"
    assert run.finish().closing == CANCELLED


def test_undo_waits_for_a_step_that_a_timeout_left_running(start):
    class Hurried(Workflow):
        async def handle(self):
            async with Saga() as saga, asyncio.timeout(5):
                saga.undo(undo, "a")
                await work("a")

    run = start(Hurried)
    run.wait(5)
    assert run.waiting == ["work a"]
    assert (run.finish().closing.failure.type, undone(run)) == ("TimeoutError", ["a"])


def test_failing_undo_is_reported_and_skips_no_other(start):
    run = start(Steps, "abc")
    run.complete("work")
    run.complete("work")
    run.fail("work")
    for label, outcome in zip("cba", (run.complete, run.fail, run.complete), strict=True):
        assert run.waiting == [f"undo {label}"]
        outcome("undo")
    assert "work broke" in run.closing.failure.message
    assert ["undo broke" in failure.message for failure in run.closing.undo_failures] == [True]


def test_cancels_and_deadlines_do_not_interrupt_undoing(start):
    class Pressed(Workflow):
        async def handle(self):
            async with asyncio.timeout(5):
                await saga_of("ab")

    run = start(Pressed)
    run.complete("work")
    run.fail("work")
    run.wait(5)
    run.cancel()
    run.cancel()
    assert (run.finish().closing, undone(run)) == (CANCELLED, ["b", "a"])
    assert not run.of(ev.ActivityCancelRequested)


def test_undo_that_raises_a_cancel_skips_no_other_and_one_with_a_bug_blocks(start):
    class Odd(Workflow):
        def raises(self, error):
            raise error

        async def handle(self, bug):
            async with Saga() as saga:
                saga.undo(undo, "a")
                saga.undo(self.raises, KeyError() if bug else asyncio.CancelledError())
                raise ApplicationError("No")

    run = start(Odd, False).finish()
    assert (undone(run), len(run.closing.undo_failures)) == (["a"], 1)
    assert block_of(start, Odd, True).error == "KeyError"


def test_saga_that_succeeds_undoes_nothing(start):
    run = start(Steps, "ab").finish()
    assert (run.result, undone(run)) == (None, [])


class Pair(Workflow):
    async def handle(self, sagas):
        await asyncio.gather(*map(saga_of if sagas else with_finally, "ab"))


@pytest.mark.parametrize("sagas", [True, False])
@pytest.mark.parametrize("cancelled", [True, False])
def test_run_stays_open_until_every_branch_has_cleaned_up(start, sagas, cancelled):
    run = start(Pair, sagas)
    if cancelled:
        run.cancel()
    else:
        run.fail("work", "a")
        run.complete("undo", "a")
    run.finish()
    assert (sorted(undone(run)), run.open) == (["a", "b"], [])
    assert type(run.closing) is (ev.WorkflowCancelled if cancelled else ev.WorkflowFailed)


def test_clean_up_that_survives_a_failure_of_its_own_is_still_waited_for(start):
    class Background(Workflow):
        async def release(self):
            with contextlib.suppress(ActivityError):
                await undo("first")
            await undo("second")

        async def hold(self):
            try:
                await wait_condition(lambda: False)
            finally:
                await self.release()

        async def handle(self):
            self.task = asyncio.create_task(self.hold())
            return await work("a")

    run = start(Background)
    run.complete("work", result=7)
    run.fail("undo")
    assert (run.closing, run.waiting) == (None, ["undo second"])
    assert run.finish().result == 7


def test_task_that_ignores_its_cancel_does_not_keep_the_run_open(start):
    class Polls(Workflow):
        async def poll(self):
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(60)

        async def handle(self):
            self.task = asyncio.create_task(self.poll())
            return await work("a")

    assert start(Polls).finish().result is None


def test_run_that_refused_one_cancel_hears_the_next(start):
    class Stubborn(Workflow):
        async def handle(self):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(60)
            await asyncio.sleep(60)

    run = start(Stubborn)
    run.cancel()
    assert run.closing is None
    run.cancel()
    assert run.closing == CANCELLED


def test_cancel_that_meets_a_failing_task_group_is_not_lost(start):
    class Retries(Workflow):
        async def handle(self):
            while True:
                try:
                    async with asyncio.TaskGroup() as group:
                        group.create_task(work("a"))
                        group.create_task(with_finally("b"))
                except* ActivityError:
                    pass

    run = start(Retries)
    run.fail("work", "a")
    run.cancel()
    run.complete("undo")
    assert run.closing == CANCELLED


def test_handler_that_fails_the_run_lets_the_body_undo(start):
    class Aborts(Steps):
        @signal
        def abort(self):
            raise ApplicationError("Aborted")

    run = start(Aborts, "a")
    run.signal("abort")
    assert (run.finish().closing.failure.message, undone(run)) == ("Aborted", ["a"])


def test_cancel_reaches_a_child_and_waits_for_it(start):
    class Parent(Workflow):
        async def handle(self):
            await child("Other")

    run = start(Parent)
    assert ev.ChildCancelRequested(1, run.open[0].run_id) in run.cancel()
    assert run.closing is None
    run.turn(ev.ChildClosed(1, CANCELLED))
    assert run.closing == CANCELLED


def test_closing_leaves_a_child_to_its_policy(start):
    class Parent(Workflow):
        async def follow(self):
            await child("Other", on_parent_close="abandon")

        async def handle(self):
            self.task = asyncio.create_task(self.follow())
            await work("a")

    run = start(Parent)
    run.complete("work")
    assert (run.result, run.of(ev.ChildCancelRequested)) == (None, [])
