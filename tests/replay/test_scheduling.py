"""Tasks, conditions and handlers act as in plain asyncio, also in runs begun on scheduling 1."""

import asyncio
import contextvars

import pytest

from driftway.model import events as ev
from driftway.workflow import (
    ApplicationError,
    Retry,
    Saga,
    Workflow,
    activity,
    continue_as_new,
    signal,
    wait_condition,
)
from tests.replay.driver import Run, raw, signal_of
from tests.replay.support import block_of, line_at, undo, work

ROLE = contextvars.ContextVar("role", default="nobody")
both = pytest.mark.parametrize("scheduling", [1, 2])


def add_old_turn(run, *events):
    """Append a turn as a release with scheduling 1 wrote it, and replay."""
    run.rows.append((run.now, ev.to_text(events)))
    return run.reload()


class Approval(Workflow):
    approved = None

    @signal
    def approve(self, role: str):
        self.approved = role

    async def handle(self):
        await work("ask")
        ROLE.set("finance")
        await wait_condition(lambda: self.approved == ROLE.get())
        await work("pay")


@both
def test_predicate_sees_the_context_of_its_task(start, scheduling):
    run = start(Approval, scheduling=scheduling).finish()
    run.signal("approve", "nobody")
    assert run.waiting == []
    run.signal("approve", "finance")
    assert run.waiting == ["work pay"]
    assert len(run.of(ev.SchedulingRaised)) == (scheduling == 1)


def test_history_in_which_a_predicate_missed_its_context_replays_and_goes_on():
    run = Run(Approval, cache=False).start(scheduling=1)
    add_old_turn(run, run.result_of("work"))
    add_old_turn(run, signal_of("approve", "finance"))
    run.signal("approve", "finance")
    assert run.finish().called == ["work ask", "work pay"]


@both
def test_all_tasks_has_the_unfinished_tasks_of_this_run(start, scheduling):
    class Joins(Workflow):
        async def send(self, label):
            await work(label)

        async def handle(self):
            self.tasks = [asyncio.create_task(self.send(n), name=str(n)) for n in range(3)]
            await self.tasks[0]
            assert asyncio.current_task() in asyncio.all_tasks()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*others)
            return [[task.get_name() for task in others], len(asyncio.all_tasks())]

    start(Joins)
    assert start(Joins, scheduling=scheduling).finish().result == [["1", "2"], 1]


@pytest.mark.parametrize("method", ["run_until_complete", "stop", "set_task_factory"])
def test_what_the_loop_lacks_is_named(start, method):
    class Calls(Workflow):
        async def handle(self):
            assert asyncio.get_running_loop().get_task_factory() is None
            getattr(asyncio.get_running_loop(), method)()

    block = block_of(start, Calls)
    assert f"no {method}()" in block.message
    assert line_at(block).startswith("getattr")


class Shop(Workflow):
    paid = closed = False

    @signal
    async def order(self):
        await wait_condition(lambda: self.paid)
        await work("ship")

    @signal
    def pay(self):
        self.paid = True

    @signal
    def close(self):
        self.closed = True

    async def handle(self, renew=False):
        await wait_condition(lambda: self.closed)
        if renew:
            continue_as_new()


@both
def test_run_waits_for_a_handler_that_waits_for_a_signal(start, scheduling):
    run = start(Shop, scheduling=scheduling)
    run.turn(signal_of("order"), signal_of("close"))
    assert run.closing is None
    run.signal("pay")
    assert (run.finish().called, run.result) == (["work ship"], None)


def test_history_that_closed_over_such_a_handler_replays():
    run = Run(Shop).start(scheduling=1)
    turn = signal_of("order"), signal_of("close"), ev.WorkflowCompleted(raw(None))
    assert add_old_turn(run, *turn).closed


def test_old_run_that_meets_no_new_rule_stays_readable_by_the_old_release(start):
    run = start(Shop, scheduling=1)
    run.turn(signal_of("pay"), signal_of("order"), signal_of("close"))
    assert (run.finish().result, run.of(ev.SchedulingRaised)) == (None, [])


def test_continue_as_new_does_not_drop_a_signal_handler(start):
    run = start(Shop, True)
    run.signal("order")
    assert "handler of the signal 'order'" in block_of(run.signal, "close").message


def test_run_waits_for_a_handler_that_began_during_its_clean_up(start):
    class Tidies(Shop):
        async def background(self):
            try:
                await wait_condition(lambda: False)
            finally:
                await undo("tidy")

        async def handle(self):
            self.task = asyncio.create_task(self.background())

    run = start(Tidies)
    run.turn(signal_of("pay"), signal_of("order"))
    run.complete("undo")
    assert (run.closing, run.waiting) == (None, ["work ship"])
    assert run.finish().result is None


class Forgets(Workflow):
    async def buggy(self):
        raise KeyError("sku")

    async def handle(self, how):
        held = [asyncio.create_task(self.buggy())]
        if how == "cycle":
            held.append(held)
        if how in ("dropped", "cycle"):
            del held
        await work("a")
        if how == "awaited":
            with pytest.raises(KeyError):
                await held[0]


@pytest.mark.parametrize("how", ["dropped", "cycle"])
def test_bug_in_a_task_that_the_code_cannot_reach_blocks_at_once(start, how):
    assert line_at(block_of(start, Forgets, how)) == 'raise KeyError("sku")'


def test_bug_in_a_task_that_is_kept_blocks_unless_it_is_awaited_before_the_end(start):
    assert line_at(block_of(start(Forgets, "kept").finish)) == 'raise KeyError("sku")'
    assert start(Forgets, "awaited").finish().result is None
    assert start(Forgets, "kept", scheduling=1).finish().result is None


def test_undo_steps_retry_for_ever_unless_they_have_a_policy(start):
    @activity(retry=Retry())
    async def declared(): ...

    class Undoes(Workflow):
        async def function(self):
            await asyncio.gather(undo.options(timeout=5)("inside"), declared.options(timeout=5)())

        async def bystander(self):
            await asyncio.sleep(1)
            await work("bystander")

        async def handle(self):
            self.task = asyncio.create_task(self.bystander())
            try:
                async with Saga() as saga:
                    saga.undo(undo, "plain")
                    saga.undo(undo.options(retry=Retry()), "explicit")
                    saga.undo(self.function)
                    raise ApplicationError("Out of stock")
            except ApplicationError:
                await undo("after")

    run = start(Undoes)
    run.wait(1)
    policies = [event.policy for event in run.finish().of(ev.ActivityScheduled)]
    assert {name: p.max_attempts for name, p in zip(run.called, policies, strict=True)} == {
        "undo inside": None,
        "declared": 5,
        "work bystander": 5,
        "undo explicit": 5,
        "undo plain": None,
        "undo after": 5,
    }
    assert policies[0].timeout == 5
