"""An evicted run does nothing more, and leaves nothing in memory."""

import asyncio
import contextvars
import gc
import logging
import sys
import weakref

import pytest

from driftway.workflow import Saga, Workflow, activity, logger, side_effect, wait_condition
from tests.replay.driver import Run
from tests.replay.support import work

RELEASED = []
TENANT = contextvars.ContextVar("tenant", default=None)


@activity
async def release():
    RELEASED.append("activity")


class Holds(Workflow):
    async def hold(self):
        try:
            async with Saga() as saga, asyncio.timeout(60):
                saga.undo(release)
                await work("a")
        finally:
            TENANT.set("leaked")
            logger.error("Releasing")
            try:
                await release()
            finally:
                side_effect(lambda: RELEASED.append("side effect"))

    async def rows(self):
        try:
            yield 1
        finally:
            await release()

    async def handle(self):
        self.generator = self.rows()
        await anext(self.generator)
        self.task = asyncio.create_task(self.hold())
        async with asyncio.TaskGroup() as group:
            group.create_task(self.hold())
            await asyncio.gather(self.hold(), asyncio.wait_for(self.hold(), 5))


@pytest.mark.filterwarnings("error")
async def test_eviction_and_collection_release_nothing_and_log_nothing(caplog):
    run = Run(Holds).start()
    instance = weakref.ref(run.execution.instance)
    with caplog.at_level(logging.DEBUG):
        run.evict()
        gc.collect()
        await asyncio.sleep(0)
    assert (RELEASED, caplog.records, TENANT.get(), instance()) == ([], [], None, None)


def test_simple_run_is_freed_without_the_collector():
    class Simple(Workflow):
        async def handle(self):
            await work("a")

    gc.disable()
    try:
        for finished in (False, True):
            run = Run(Simple).start()
            execution, instance = weakref.ref(run.execution), weakref.ref(run.execution.instance)
            run.finish() if finished else run.evict()
            assert (execution(), instance()) == (None, None)
    finally:
        gc.enable()


class Swallows(Workflow):
    async def handle(self, how):
        while True:
            try:
                if how == "step":
                    await work("a")
                elif how == "timeout":
                    await wait_condition(lambda: False, timeout=5)
                elif how == "task":
                    await asyncio.create_task(asyncio.sleep(5))
                elif how == "group":
                    async with asyncio.TaskGroup() as group:
                        group.create_task(work("a"))
                else:
                    await asyncio.sleep(side_effect(lambda: 5))
            except BaseException:
                continue


@pytest.mark.parametrize("how", ["step", "timeout", "task", "group", "side effect"])
def test_run_that_swallows_every_exception_cannot_hang_its_eviction(how):
    run = Run(Swallows).start(how)
    before = list(run.execution.open_steps), run.execution.wake_at
    run.evict()
    gc.collect(1)
    assert (list(run.load().open_steps), run.execution.wake_at) == before
    run.evict()


def test_debuggers_trace_function_is_restored_after_such_an_eviction():
    def debugger(frame, event, argument):
        return None

    run, outer = Run(Swallows).start("side effect"), sys.gettrace()
    sys.settrace(debugger)
    try:
        run.evict()
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(outer)
