"""Plain asyncio in workflow code, and durable time."""

import asyncio
import contextlib
import gc
import inspect
import itertools
import math
from random import Random

import pytest

from driftway.model import events as ev
from driftway.workflow import ActivityError, Workflow, now, query, signal, wait_condition
from tests.replay.driver import START
from tests.replay.support import block_of, line_at, undo, work


async def call(label):
    return await work(label)


class Twenty(Workflow):
    async def handle(self, how):
        if how == "as_completed":
            return [await each for each in asyncio.as_completed([call(n) for n in range(20)])]
        if how == "async for":
            return [s.result() async for s in asyncio.as_completed([work(n) for n in range(20)])]
        order, pending = [], [work(n) for n in range(20)]
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            order += [step.result() for step in done]
        return order


@pytest.mark.parametrize("how", ["as_completed", "async for", "wait"])
def test_twenty_activities_come_back_in_a_known_order(start, how):
    run = start(Twenty, how)
    assert run.called == [f"work {n}" for n in range(20)]
    order = Random(1).sample(range(20), 20)
    batches = [order[at : at + 5] for at in range(0, 20, 5)]
    for batch in batches:
        run.turn(*(run.result_of("work", n, result=n) for n in batch))
    assert run.result == ([n for b in batches for n in sorted(b)] if how == "wait" else order)


class Chains(Workflow):
    async def chain(self, name):
        return [await work(f"{name}1"), await work(f"{name}2")]

    async def handle(self, grouped):
        if not grouped:
            return await asyncio.gather(self.chain("a"), self.chain("b"))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.chain(name)) for name in "ab"]
        return [task.result() for task in tasks]


ORDERS = [
    order
    for order in itertools.permutations(["a1", "a2", "b1", "b2"])
    if order.index("a1") < order.index("a2") and order.index("b1") < order.index("b2")
]


@pytest.mark.parametrize("grouped", [False, True])
def test_each_chain_gets_its_own_results_in_every_order(start, grouped):
    for order in ORDERS:
        run = start(Chains, grouped)
        for label in order:
            run.complete("work", label, result=label)
        assert run.result == [["a1", "a2"], ["b1", "b2"]]


def test_failing_chain_stops_the_other_in_a_task_group(start):
    for order in ORDERS:
        run = start(Chains, True)
        for label in order[: order.index("a2")]:
            run.complete("work", label)
        others = [step.step for step in run.open if step.step != run.step("work", "a2")]
        run.fail("work", "a2")
        assert run.closing.failure.type == "ActivityError"
        assert [event.step for event in run.of(ev.ActivityCancelRequested)] == others


def test_task_group_takes_activities_and_its_failure_does_not_spoil_a_timeout(start):
    class Grouped(Workflow):
        async def handle(self):
            async with asyncio.timeout(10):
                try:
                    async with asyncio.TaskGroup() as group:
                        group.create_task(work("a"))
                        group.create_task(work("b"), name="b")
                except* ActivityError:
                    pass
                await work("c")

    run = start(Grouped)
    run.fail("work", "a")
    run.wait(10)
    assert run.closing.failure.type == "TimeoutError"


def test_semaphore_limits_what_runs_at_once(start):
    class Limited(Workflow):
        async def one(self, label):
            async with self.slots:
                return await work(label)

        async def handle(self):
            self.slots = asyncio.BoundedSemaphore(2)
            return await asyncio.gather(*map(self.one, "abcd"))

    run = start(Limited)
    assert run.waiting == ["work a", "work b"]
    run.complete("work", "b")
    assert run.waiting == ["work a", "work c"]
    assert run.finish().result == [None] * 4


def test_shielded_step_outlives_a_timeout(start):
    class Shields(Workflow):
        async def handle(self):
            step = work("slow")
            try:
                return await asyncio.wait_for(asyncio.shield(step), 5)
            except TimeoutError:
                return ["late", await step]

    run = start(Shields)
    assert run.wait(5) == [ev.TimerFired(2)]
    run.complete("work", result=1)
    assert run.result == ["late", 1]


def test_futures_made_by_hand_keep_their_order_under_wait(start):
    class ByHand(Workflow):
        async def handle(self):
            futures = [asyncio.Future() for _ in range(20)]
            for number, future in enumerate(futures):
                future.set_result(number)
            done, _ = await asyncio.wait(futures)
            return [done.pop().result(), *(future.result() for future in done)]

    assert start(ByHand).result == list(range(20))


def test_set_of_coroutines_is_refused(start):
    class Unordered(Workflow):
        async def handle(self):
            for each in asyncio.as_completed({call("a"), call("b")}):
                await each

    with pytest.warns(RuntimeWarning, match="never awaited"):
        assert "Pass a list" in block_of(start, Unordered).message
        gc.collect()


async def test_asyncio_is_itself_outside_a_workflow():
    assert await asyncio.wait_for(asyncio.sleep(0, "a"), timeout=5) == "a"
    gathering = asyncio.gather(asyncio.sleep(0, "b"), return_exceptions=True)
    assert (type(gathering).__module__, await gathering) == ("asyncio.tasks", ["b"])
    async with asyncio.TaskGroup() as group, asyncio.Semaphore():
        done, _ = await asyncio.wait([group.create_task(asyncio.sleep(0))])
    assert (type(group), type(done)) == (asyncio.TaskGroup, set)
    assert [await each for each in asyncio.as_completed([asyncio.sleep(0, "c")])] == ["c"]
    assert list(inspect.signature(asyncio.wait_for).parameters) == ["fut", "timeout"]
    assert inspect.iscoroutinefunction(asyncio.wait_for)


class Deadline(Workflow):
    told = False

    @signal
    def tell(self):
        self.told = True

    async def handle(self, how):
        if how == "timeout":
            async with asyncio.timeout(60):
                await wait_condition(lambda: self.told)
        elif how == "wait_for":
            await asyncio.wait_for(wait_condition(lambda: self.told), 60)
        else:
            await wait_condition(lambda: self.told, timeout=60)
        await work("after")


@pytest.mark.parametrize("how", ["timeout", "wait_for", "wait_condition"])
def test_timer_is_cancelled_if_the_signal_wins_and_fails_the_run_if_not(start, how):
    run = start(Deadline, how)
    assert run.wake_at == START + 60
    run.signal("tell")
    assert (run.wake_at, run.wait(100), run.of(ev.TimerFired)) == (None, [], [])
    assert run.of(ev.TimerCancelled) == [ev.TimerCancelled(1)]
    run = start(Deadline, how)
    run.wait(60)
    assert run.closing.failure.type == "TimeoutError"


def test_deadline_can_be_moved_and_works_in_the_clean_up_after_a_cancel(start):
    class Extends(Workflow):
        async def handle(self):
            try:
                await wait_condition(lambda: False)
            except asyncio.CancelledError:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(5) as deadline:
                        await work("a")
                        deadline.reschedule(deadline.when() + 10)
                        await work("b")
                return deadline.expired()

    run = start(Extends)
    run.cancel()
    run.complete("work")
    assert run.wake_at == START + 15
    run.wait(15)
    assert run.result is True


def test_overdue_timers_fire_in_the_order_in_which_they_were_due(start):
    class Sleepers(Workflow):
        async def after(self, seconds):
            await asyncio.sleep(seconds)
            await work(seconds)

        async def handle(self):
            await asyncio.gather(*map(self.after, [30, 10, 20, 99]), asyncio.sleep(math.inf))

    run = start(Sleepers)
    run.now += 50
    assert run.turn(timers=False) == []
    run.turn()
    assert (run.called, run.wake_at) == (["work 10", "work 20", "work 30"], START + 99)


def test_time_never_runs_backwards(start):
    class Clock(Workflow):
        async def handle(self):
            await work("a")
            return now().timestamp()

    run = start(Clock)
    run.now -= 5
    assert run.finish().result == START


def test_turn_with_nothing_to_commit_changes_nothing(start):
    class Watches(Workflow):
        late = False

        @query
        def state(self):
            return [self.late, now().timestamp()]

        async def handle(self):
            await wait_condition(lambda: now().timestamp() > START)
            self.late = True
            await wait_condition(lambda: False)

    run = start(Watches)
    assert run.wait(5) == []
    assert run.query("state") == [False, START]


def test_polling_with_no_delay_blocks_with_the_cure(start, monkeypatch):
    class Spins(Workflow):
        async def handle(self):
            while True:
                await asyncio.sleep(0)

    monkeypatch.setattr("driftway.replay.loop.event_loop.TURN_CALLBACKS", 1000)
    block = block_of(start, Spins)
    assert (block.error, line_at(block)) == ("LimitError", "await asyncio.sleep(0)")


def test_bug_in_a_predicate_blocks_at_its_line(start):
    class Divides(Deadline):
        async def handle(self):
            await wait_condition(lambda: 0 / (not self.told))

    block = block_of(start(Divides).signal, "tell")
    assert (block.error, "lambda" in line_at(block)) == ("ZeroDivisionError", True)


class Forgets(Workflow):
    async def broken(self):
        return (await work("a"))["missing"]

    async def handle(self, how):
        task = asyncio.create_task(self.broken())
        if how == "dropped":
            del task
        await undo("b")
        if how == "awaited":
            try:
                await task
            except TypeError:
                return "caught"
        return "unseen"


def test_bug_in_a_task_blocks_unless_the_code_can_still_catch_it(start):
    block = block_of(start(Forgets, "dropped").complete, "work")
    assert line_at(block) == 'return (await work("a"))["missing"]'
    assert start(Forgets, "awaited").finish().result == "caught"
