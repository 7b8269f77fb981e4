"""Code that differs from its history blocks the run, at the line where it differs."""

import asyncio

import pytest

from driftway.model import events as ev
from driftway.workflow import (
    Workflow,
    child,
    deprecate_patch,
    get_version,
    patched,
    query,
    side_effect,
    signal,
    update,
    wait_condition,
)
from tests.replay.support import block_of, line_at, undo, work


class Plain(Workflow):
    async def handle(self):
        await work("a")
        await work("b")


class Renamed(Workflow):
    async def handle(self):
        await undo("a")


class Sleeps(Workflow):
    async def handle(self):
        await asyncio.sleep(5)


class Delegates(Workflow):
    async def handle(self):
        await child("Other")


class Records(Workflow):
    async def handle(self):
        side_effect(lambda: 1)


class Waits(Workflow):
    async def handle(self):
        await wait_condition(lambda: False)


class Doubles(Workflow):
    async def handle(self):
        await asyncio.gather(work("a"), work("b"))


class Swallows(Workflow):
    async def handle(self):
        while True:
            try:
                await undo("a")
            except BaseException:
                continue


@pytest.mark.parametrize(
    ("code", "difference", "line"),
    [
        (Renamed, "Step 1: history has work, the code asked for undo", 'await undo("a")'),
        (Swallows, "Step 1: history has work, the code asked for undo", 'await undo("a")'),
        (Sleeps, "the code asked for a timer", "await asyncio.sleep(5)"),
        (Delegates, "the code asked for the child workflow Other", 'await child("Other")'),
        (Records, "the code asked for a side effect", "side_effect(lambda: 1)"),
        (Waits, "the code asked for nothing", "await wait_condition(lambda: False)"),
        (Doubles, "Step 2: history has nothing more", 'await asyncio.gather(work("a"), work("b"))'),
    ],
)
def test_other_command_is_named_with_its_line(start, code, difference, line):
    run = start(Plain).deploy(code)
    block = block_of(run.finish)
    assert (block.error, line_at(block)) == ("NondeterminismError", line)
    assert difference in block.message
    assert block.fingerprint == run.definition.fingerprint
    assert run.deploy(Plain).finish().called == ["work a", "work b"]


def test_code_that_ends_early_blocks(start):
    class Shorter(Workflow):
        async def handle(self):
            await work("a")

    run = start(Plain)
    run.complete("work")
    block = block_of(run.deploy(Shorter).finish)
    assert "history has work, the code asked for the run's completion" in block.message


def test_run_begun_by_a_newer_engine_blocks(start):
    run = start(Plain)
    (at, text), scheduling = run.rows[0], f'"scheduling":{ev.SCHEDULING}'
    run.rows[0] = at, text.replace(scheduling, '"scheduling":999')
    assert "Upgrade the worker" in block_of(run.reload).message


class Patched(Workflow):
    async def handle(self):
        await work("a")
        patched("x")
        await work("b")
        await work("c")


class Ranged(Workflow):
    async def handle(self):
        await work("a")
        get_version("x", -1, 1)
        await work("b")


class Deprecates(Workflow):
    async def handle(self):
        await work("a")
        deprecate_patch("x")
        await work("b")
        await work("c")


class Earlier(Workflow):
    async def handle(self):
        patched("x")
        await work("a")
        await work("b")


class Later(Workflow):
    async def handle(self):
        await work("a")
        await work("b")
        deprecate_patch("x")
        await work("c")


def block_after_the_marker(start, born, deployed):
    run = start(born)
    run.complete("work")
    block = block_of(run.deploy(deployed).finish)
    assert block.error == "NondeterminismError"
    assert "'x'" in block.message
    return block


@pytest.mark.parametrize(
    ("born", "deployed", "line"),
    [
        (Patched, Ranged, 'get_version("x", -1, 1)'),
        (Deprecates, Ranged, 'get_version("x", -1, 1)'),
        (Ranged, Patched, 'patched("x")'),
        (Ranged, Deprecates, 'deprecate_patch("x")'),
    ],
)
def test_marker_met_by_the_other_kind_of_call_blocks(start, born, deployed, line):
    assert line_at(block_after_the_marker(start, born, deployed)) == line


def test_marker_whose_call_is_gone_blocks(start):
    block = block_after_the_marker(start, Patched, Plain)
    assert "Put the patched() call back" in block.message
    assert line_at(block) == 'await work("b")'


@pytest.mark.parametrize("born", [Patched, Deprecates])
@pytest.mark.parametrize("deployed", [Earlier, Later])
def test_call_that_moved_to_another_turn_blocks_naming_its_line(start, born, deployed):
    block = block_after_the_marker(start, born, deployed)
    assert "no longer reached in the turn that recorded it" in block.message
    assert start(deployed).definition.change_points["x"].location in block.message


class Hidden(Workflow):
    """Calls that the source scan cannot see."""

    async def handle(self, how):
        ask = globals()["patched"]
        if how == "computed":
            ask(f"release-{how}")
        if how == "by birth":
            ask("guess")
        ask("twice", in_flight=True)
        ask("twice", in_flight=True)  # again


def test_call_that_the_scan_missed_blocks_if_its_answer_would_be_a_guess(start):
    block = block_of(start, Hidden, "by birth")
    assert (block.error, line_at(block)) == ("DefinitionError", 'ask("guess")')
    assert "Pass in_flight=True" in block.message


def test_id_at_two_sites_that_the_scan_missed_blocks(start):
    block = block_of(start, Hidden, "twice")
    assert block.error == "DefinitionError" and line_at(block).endswith("# again")
    assert "'twice' is used at" in block.message


def test_computed_id_that_the_scan_missed_blocks(start):
    block = block_of(start, Hidden, "computed")
    assert line_at(block) == 'ask(f"release-{how}")'
    assert "not a constant" in block.message


class Misplaced(Workflow):
    def ask(self):
        return patched("x")

    @signal
    def poke(self):
        self.ask()

    @update
    async def change(self):
        await work("first")
        self.ask()

    @query
    def peek(self):
        return self.ask()

    async def handle(self):
        await wait_condition(lambda: False)


def test_version_call_from_a_handler_says_where_it_belongs(start):
    run = start(Misplaced)
    block = block_of(run.signal, "poke")
    assert "belongs in the workflow body, not in a signal handler" in block.message
    assert line_at(block) == 'return patched("x")'
    with pytest.raises(RuntimeError, match="not in a query handler"):
        run.query("peek")
    run.update("change")
    assert "not in an update handler" in block_of(run.finish).message
    assert run.markers == {}


async def test_version_call_from_an_activity_says_where_it_belongs():
    with pytest.raises(RuntimeError, match="cannot be called from an activity"):
        patched("x")
