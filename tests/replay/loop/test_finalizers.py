"""What the garbage collector starts belongs to no run, and async generators close in their own."""

import asyncio
import contextlib
import contextvars
import gc
import sys
import threading
import weakref

import pytest

from driftway.model import events as ev
from driftway.workflow import Saga, Workflow, activity, random, set_attributes, wait_condition
from tests.replay.driver import Run
from tests.replay.support import block_of, line_at, undo, work

RAN = []
TENANT = contextvars.ContextVar("tenant", default=None)


@activity
async def release():
    RAN.append("release")


@pytest.fixture(autouse=True)
def ignored(monkeypatch):
    """Collections happen only where a test asks. Gives the errors that finalizers raised."""
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", lambda error: errors.append(str(error.exc_value)))
    RAN.clear()
    gc.disable()
    yield errors
    gc.collect(0)
    gc.enable()


class Garbage:
    def __init__(self, *held):
        self.me, self.held = self, held


class Finalized(Garbage):
    def __del__(self):
        self.held[0]()


def in_generator(action):
    def rows():
        try:
            yield
        finally:
            action()

    next(generator := rows())
    Garbage(generator)


class Bystander(Workflow):
    async def handle(self):
        gc.collect(0)
        return [random().random(), TENANT.get(), await work("mine")]


@pytest.mark.parametrize(
    "litter", [Finalized, in_generator, lambda action: weakref.finalize(Garbage(), action)]
)
@pytest.mark.parametrize(
    "action",
    [release, lambda: set_attributes(a=1), lambda: random().random(), lambda: TENANT.set("other")],
)
def test_finalizer_does_nothing_to_the_run_whose_turn_it_interrupts(litter, action):
    class Litters(Workflow):
        async def handle(self):
            litter(action)

    undisturbed = Run(Bystander).start().finish().events
    Run(Litters).start()
    assert Run(Bystander).start().finish().events == undisturbed


@pytest.mark.parametrize("thread", [False, True])
async def test_abandoned_coroutine_runs_no_activity_between_turns(thread):
    async def holds():
        try:
            await asyncio.sleep(0)
        finally:
            await release()

    class Abandons(Workflow):
        async def handle(self):
            self.me, self.coroutine = self, holds()
            self.coroutine.send(None)

    Run(Abandons).start()
    if thread:
        (collector := threading.Thread(target=gc.collect, args=[0])).start()
        collector.join()
    gc.collect(0)
    assert RAN == []


async def test_task_that_a_finalizer_starts_gets_the_outer_loop_and_runs_no_activity():
    tasks = []

    async def clean_up():
        with pytest.raises(GeneratorExit, match=r"release.* during garbage collection"):
            await release()

    Finalized(lambda: tasks.append(asyncio.create_task(clean_up())))
    Run(Bystander).start().evict()
    await tasks[0]
    assert RAN == []
    await release()
    assert RAN == ["release"]


def test_finalizer_that_wakes_its_own_run_blocks_it():
    class Wakes(Workflow):
        async def handle(self):
            freed = asyncio.Event()
            in_generator(freed.set)
            await freed.wait()
            await work("a")

    run = Run(Wakes).start()
    gc.collect(0)
    assert "contextlib.closing" in block_of(run.wait, 1).message
    assert run.called == []


class Reader(Workflow):
    async def pages(self, name):
        async with self.lock:
            try:
                yield 1
                yield 2
            finally:
                await undo(name)

    async def handle(self, how):
        self.lock = asyncio.Lock()
        pages = self.pages(how)
        async for _ in pages:
            break
        if how == "kept":
            self.kept = pages
        elif how == "cycle":
            Garbage(pages)
        del pages
        if how != "last":
            await work("a")
            await work("b")
        return self.lock.locked()


@pytest.mark.parametrize("scheduling", [1, 2])
def test_async_generator_is_closed_on_break(start, scheduling):
    run = start(Reader, "break", scheduling=scheduling)
    assert run.waiting == ["work a", "undo break"]
    assert run.finish().result is False


@pytest.mark.parametrize("how", ["kept", "cycle", "last"])
def test_run_closes_its_async_generators_and_waits_for_them(start, how):
    run = start(Reader, how)
    while run.waiting != [f"undo {how}"]:
        run.complete("work")
    assert run.closing is None
    assert run.finish().result is True


@pytest.mark.parametrize("collect_in_replay", [False, True])
def test_async_generator_in_a_cycle_replays_whenever_the_collector_ran(collect_in_replay):
    run = Run(Reader).start("cycle")
    gc.collect(0)
    run.complete("work")
    assert run.waiting == ["work b", "undo cycle"]
    run.evict()
    threshold = gc.get_threshold()
    if collect_in_replay:
        gc.set_threshold(1, 10**6)
        gc.enable()
    try:
        run.load()
    finally:
        gc.disable()
        gc.set_threshold(*threshold)
    run.complete("undo")
    assert run.finish().result is False


def test_renaming_an_async_generator_or_using_another_is_harmless():
    class Renamed(Workflow, name="Reader"):
        @contextlib.asynccontextmanager
        async def span(self):
            yield

        async def rows(self, name):
            try:
                yield 1
            finally:
                await undo(name)

        async def handle(self, how):
            async with self.span():
                await anext(self.rows(how))
                await work("a")

    assert Run(Reader).start("break").deploy(Renamed).finish().result is None


def test_history_that_left_a_generator_open_replays_and_then_closes_it():
    run = Run(Reader).start("break", scheduling=1)
    run.rows = [(run.now, ev.to_text(run.events[:2]))]
    assert run.reload() and run.waiting == ["work a"]
    run.complete("work")
    assert run.waiting == ["work b", "undo break"]


def test_many_async_generators_and_a_saga_inside_one(start):
    class Many(Workflow):
        closed = 0

        async def rows(self):
            async with Saga() as saga:
                saga.undo(undo, "never")
                try:
                    yield
                finally:
                    self.closed += 1

        async def handle(self):
            for _ in range(200):
                await anext(self.rows())
            await wait_condition(lambda: self.closed == 200)

    run = start(Many)
    assert (run.result, run.called) == (None, [])


def test_bug_in_the_clean_up_of_an_async_generator_blocks_at_its_line(start):
    class Buggy(Workflow):
        async def rows(self):
            try:
                yield
            finally:
                raise KeyError("cursor")

        async def handle(self):
            await anext(self.rows())
            await work("a")

    assert line_at(block_of(start, Buggy)) == 'raise KeyError("cursor")'


def test_eviction_unwinds_each_task_in_its_own_context(ignored):
    seen = []

    class Traced(Workflow):
        def rows(self):
            try:
                yield
            finally:
                set_attributes(done=True)

        async def traced(self, tenant):
            token = TENANT.set(tenant)
            try:
                await work(tenant)
            finally:
                seen.append(TENANT.get())
                TENANT.reset(token)
                seen.append(TENANT.get())

        async def handle(self):
            self.left = self.rows()
            next(self.left)
            self.task = asyncio.create_task(self.traced("b"))
            await self.traced("a")

    Run(Traced).start().evict()
    gc.collect(0)
    assert (seen, ignored) == (["a", None, "b", None], [])
