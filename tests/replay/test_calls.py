"""Children, side effects, time, randomness and logging."""

import asyncio
import itertools
import logging
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest

from driftway.model import events as ev
from driftway.model.failures import Failure
from driftway.workflow import (
    ChildError,
    Retry,
    Workflow,
    activity,
    child,
    continue_as_new,
    info,
    logger,
    now,
    random,
    side_effect,
    signal,
    sleep,
    uuid4,
    wait_condition,
)
from tests.replay.driver import START, Run, decoded, raw, signal_of
from tests.replay.support import block_of, line_at, work


@dataclass
class Label:
    code: str


class Ship(Workflow, queue="docks"):
    async def handle(self, order: int) -> Label: ...


class Order(Workflow):
    async def handle(self):
        try:
            return (await child(Ship, 7, timeout=timedelta(minutes=1))).code
        except ChildError as error:
            return [error.status, error.cause.type, error.cause.details]


def test_child_starts_on_its_queue_and_gives_a_typed_result(start):
    run = start(Order)
    [started] = run.open
    assert (started.queue, started.timeout, decoded(started.args)) == ("docks", 60, [7])
    run.turn(ev.ChildClosed(1, ev.WorkflowCompleted(raw({"code": "X1"}))))
    assert run.result == "X1"


def test_child_has_the_same_ids_if_its_turn_is_taken_again(new_run):
    first, again, other = (new_run(Order, run_id=id).start().open[0] for id in "aab")
    assert first == again
    assert first.run_id != other.run_id
    assert first.workflow_id != other.workflow_id


@pytest.mark.parametrize(
    ("closing", "seen"),
    [
        (ev.WorkflowFailed(Failure("Lost", "", raw({"at": 3}))), ["failed", "Lost", {"at": 3}]),
        (ev.WorkflowTerminated(), ["terminated", "WorkflowTerminated", None]),
        (ev.WorkflowTimedOut(), ["timed_out", "WorkflowTimedOut", None]),
    ],
)
def test_child_that_does_not_complete_says_how_and_why(start, closing, seen):
    run = start(Order)
    run.turn(ev.ChildClosed(1, closing))
    assert run.result == seen


@activity
def charge(amount: int, *, currency: str = "EUR") -> int:
    return amount


def test_options_and_keywords_of_a_call_are_recorded(start):
    class Charges(Workflow):
        async def handle(self):
            await charge.options(queue="bank", retry=Retry(max_attempts=2))(5, currency="USD")

    [call] = start(Charges).open
    assert (call.queue, call.policy.max_attempts) == ("bank", 2)
    assert (decoded(call.args), decoded(call.keywords)) == ([5], {"currency": "USD"})


def test_argument_that_does_not_fit_blocks_even_if_caught(start):
    class Charges(Workflow):
        async def handle(self):
            try:
                await charge("five")
            except Exception:
                return

    block = block_of(start, Charges)
    assert (block.error, line_at(block)) == ("PayloadError", 'await charge("five")')


async def test_activity_outside_a_workflow_just_runs():
    assert await charge(5) == 5


def test_side_effect_runs_once_and_keeps_its_type(start):
    calls = itertools.count(1)

    def label() -> Label:
        return Label(f"L{next(calls)}")

    class Records(Workflow):
        async def handle(self):
            values = side_effect(label), side_effect(lambda: Decimal(next(calls)))
            await work("a")
            return list(map(repr, values))

    assert start(Records).finish().result == ["Label(code='L1')", "Decimal('2')"]
    assert next(calls) == 3


def test_side_effect_that_raises_blocks_even_if_caught(start):
    class Records(Workflow):
        async def handle(self):
            try:
                side_effect(lambda: {}["missing"])
            except KeyError:
                return

    assert block_of(start, Records).error == "KeyError"


class Draws(Workflow):
    async def handle(self):
        drawn = [str(uuid4()), str(uuid4()), random().random()]
        await work(drawn)
        await sleep(timedelta(hours=1))
        run = info()
        return [drawn, now().timestamp(), run.started_at.timestamp(), run.id, run.type, run.steps]


def test_chance_and_time_replay_and_differ_between_runs(new_run):
    run = new_run(Draws).start()
    [drawn] = decoded(run.open[0].args)
    run.finish().wait(3600)
    assert run.result == [drawn, START + 3600, START, "wf-1", "Draws", 2]
    [other] = decoded(new_run(Draws, run_id="run-2").start().open[0].args)
    assert len({*drawn, *other}) == 6


def test_logger_is_silent_on_replay(start, caplog):
    class Logs(Workflow):
        async def handle(self):
            for label in "ab":
                logger.info("Before %s", label)
                await work(label)

    with caplog.at_level(logging.INFO):
        start(Logs).finish()
    assert [(r.message, r.workflow_id) for r in caplog.records] == [
        ("Before a", "wf-1"),
        ("Before b", "wf-1"),
    ]


def test_activity_that_the_run_closes_over_is_reported(start, caplog):
    class Forgets(Workflow):
        async def handle(self):
            work("a")

    start(Forgets)
    assert caplog.messages == ["The run closed before work could start. Is an await missing?"]


def test_continue_as_new_passes_through_handlers_of_errors_and_task_groups(start):
    class Renews(Workflow):
        async def handle(self, month: int):
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(asyncio.sleep(60))
                    continue_as_new(month + 1)
            except Exception:
                return

    assert start(Renews, 1).closing == ev.WorkflowContinuedAsNew(raw([2]))


class Listener(Workflow):
    @signal
    def ping(self) -> None: ...

    async def handle(self) -> int:
        await work("first")
        await wait_condition(lambda: info().history_is_long)
        return info().messages


def test_code_is_told_that_its_history_is_long_even_if_it_is_all_signals():
    run = Run(Listener, cache=False).start()
    run.complete("work")
    run.turn(*[signal_of("ping")] * 19_997, signal_of("unknown"))
    assert run.closing is None
    run.signal("ping")
    assert run.result == 19_998
