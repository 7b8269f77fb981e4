"""A recorded result goes only to the call that produced it, and harmless edits block nothing."""

import textwrap

import pytest

from driftway.model.errors import UsageError
from tests.replay.driver import Run
from tests.replay.support import block_of, line_at, load_module, work

APP = """
import asyncio
import os
from dataclasses import dataclass

from driftway.model.payloads.sets import OrderedSet
from driftway.workflow import Workflow, activity, child, patched, side_effect, sleep, wait_condition

BATCH = 100
ITEMS = ("rope", "lamp")
LIMIT = os.environ.get("MATCHING_LIMIT", "1")

@dataclass
class Parcel:
    id: str
    # new field

    def label(self):
        return "to " + self.id

@activity
async def charge(what, cents=0): ...

@activity
async def audit(): ...

@activity
async def ship(parcel: Parcel): ...

@activity
async def quote(items: set[str]) -> list[str]: ...

@activity
async def tag(items: set[str]) -> None: ...

class Flow(Workflow):
    async def pay(self, what):
        await charge(what)

    async def handle(self):
{body}
        await wait_condition(lambda: False)
"""


@pytest.fixture
def build(tmp_path):
    def build(*lines, edit=("", "")):
        source = APP.format(body=textwrap.indent("\n".join(lines), " " * 8))
        return load_module(tmp_path, source.replace(*edit)).Flow

    return build


GOODS, DEPOSIT = 'await charge("goods", 99)', 'await charge("deposit", 1)'
WAIT = "await wait_condition(lambda: False, timeout=30 * 86400)"
LOOP = "for item in ITEMS: await charge(item)"


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ([GOODS], [DEPOSIT, GOODS], DEPOSIT, "steps were added"),
        ([GOODS], [DEPOSIT, "await audit()", f"paid = {GOODS}"], DEPOSIT, "steps were added"),
        ([GOODS, DEPOSIT], [DEPOSIT, GOODS], DEPOSIT, "reordered"),
        ([DEPOSIT, GOODS], [GOODS], GOODS, "a step was removed"),
        ([DEPOSIT, "await audit()", GOODS], [GOODS], GOODS, "a step was removed"),
        ([GOODS], [DEPOSIT, 'await charge("goods", 90)'], DEPOSIT, "a step beside it"),
        ([DEPOSIT, GOODS], ['await charge("goods", 90)'], 'await charge("goods", 90)', "beside it"),
        ([WAIT], ["await sleep(1)", WAIT.replace("30", "31")], "await sleep(1)", "beside it"),
        ([WAIT], ["await sleep(1)", WAIT], "await sleep(1)", "steps were added"),
        (["await sleep(1)", WAIT], [WAIT], WAIT, "a step was removed"),
        (["await sleep(1)", WAIT], [WAIT, "await sleep(1)"], WAIT, "reordered"),
        (
            ['await self.pay("goods")'],
            ['await self.pay("deposit")', 'await self.pay("goods")'],
            "await charge(what)",
            "steps were added",
        ),
        (
            ['await child("Pay", 2)'],
            ['await child("Pay", 1)', 'await child("Pay", 2)'],
            'await child("Pay", 1)',
            "steps were added",
        ),
        (
            ["a = side_effect(lambda: 1)", "b = side_effect(lambda: 2)"],
            ["b = side_effect(lambda: 2)", "a = side_effect(lambda: 1)"],
            "b = side_effect(lambda: 2)",
            "reordered",
        ),
    ],
)
def test_a_step_that_has_moved_blocks_while_it_is_pending(start, build, old, new, line, cause):
    run = start(build(*old)).deploy(build(*new))
    block = block_of(run.load)
    assert cause in block.message
    assert "patched()" in block.message
    assert line_at(block) == line


@pytest.mark.parametrize(
    "items",
    ['("tent", "rope", "lamp")', '("lamp",)', '("lamp", "rope")'],
    ids=["in", "out", "swap"],
)
@pytest.mark.parametrize(
    "line",
    [
        LOOP,
        "for n, item in enumerate(ITEMS): await self.pay(item)",
        "for item in {items}: await charge(item)",
        "items = {items}\nfor item in items: await charge(item)",
        "for item in ITEMS: await sleep(ord(item[0]))",
    ],
)
def test_a_pending_item_of_a_constant_loop_that_has_moved_blocks(build, line, items):
    old = '("rope", "lamp")'
    run = Run(build(line.format(items=old))).start()
    run.deploy(build(line.format(items=items), edit=(old, items)))
    assert "items of the loop" in block_of(run.load).message


def test_side_effects_in_a_loop_that_is_reordered_block(start, build):
    line = "found = {item: side_effect(lambda: item) for item in ITEMS}"
    run = start(build(line)).deploy(build(line, edit=('"rope", "lamp"', '"lamp", "rope"')))
    assert "items of the loop" in block_of(run.load).message


def test_a_computed_item_that_has_moved_blocks_before_the_recorded_call_is_repeated(start, build):
    line = "for item in ' '.join(ITEMS).split(): await charge(item)"
    run = start(build(line)).deploy(build(line, edit=('("rope"', '("tent", "rope"')))
    assert "shifted or swapped" in block_of(run.complete, "charge", "rope").message
    assert run.called == ["charge rope"]


def test_finished_items_that_have_shifted_block(start, build):
    run = start(build(LOOP)).finish()
    run.deploy(build(LOOP, edit=('("rope", "lamp")', '("lamp", "tent")')))
    assert "shifted or swapped" in block_of(run.load).message


def test_a_history_with_no_origins_blocks_before_a_call_is_repeated(start, build):
    run = start(build(GOODS)).without_origins().deploy(build(DEPOSIT, GOODS))
    assert "shifted or swapped" in block_of(run.complete, "charge").message
    assert run.called == ["charge goods 99"]


@pytest.mark.parametrize(
    ("old", "new", "edit"),
    [
        (['await charge("Thanks")'], ['await charge("Thank you")'], ("", "")),
        ([GOODS, GOODS], [DEPOSIT, GOODS], ("", "")),
        ([DEPOSIT, GOODS], [GOODS, GOODS], None),
        (["await charge(BATCH)"], None, ("BATCH = 100", "BATCH = 250")),
        (["await charge(BATCH)", "await charge(100)"], None, ("BATCH = 100", "BATCH = 250")),
        (["await charge(BATCH)"], ["await self.pay(BATCH)"], ("BATCH = 100", "BATCH = 250")),
        (['await ship(Parcel("p"))'], None, ("# new field", "fragile: bool = False")),
        (['await charge(Parcel("p").label())'], None, ('"to "', '"for "')),
        (["await sleep(1)", "await sleep(3)"], ["await sleep(3)", "await sleep(7)"], ("", "")),
        (["for n in 1, 2, 3: await sleep(n * BATCH)"], None, ("BATCH = 100", "BATCH = 200")),
        (["for n in range(1, 4): await charge(n * BATCH)"], None, ("= 100", "= 200")),
        ([LOOP], None, ('("rope", "lamp")', '("cord", "torch")')),
        (['await charge({"a": 1, "b": 2})'], ['await charge({"b": 2, "a": 1})'], ("", "")),
        (["side_effect(lambda: 1)"], ["a = side_effect(lambda: 2)"], ("", "")),
    ],
)
@pytest.mark.parametrize("finished", [False, True])
def test_an_edit_in_place_keeps_what_history_has(build, old, new, edit, finished):
    run = Run(build(*old), cache=False).start()
    if finished:
        run.finish().wait(1000)
    before = run.events
    run.deploy(build(*(new or old), edit=edit or ("", ""))).finish().wait(1000)
    assert run.events[: len(before)] == before


@pytest.mark.parametrize(
    ("old", "new", "called"),
    [
        (["await sleep(1)"], ["await sleep(1)", GOODS], ["charge goods 99"]),
        (["await sleep(1)", GOODS], ["await sleep(1)"], []),
        ([], ["if patched('goods'):", f"    {GOODS}"], []),
    ],
)
def test_an_edit_in_place_may_come_with_changes_to_later_steps(start, build, old, new, called):
    run = start(build('await charge("Thanks")', *old))
    run.deploy(build('await charge("Thank you")', *new)).finish().wait(1)
    assert run.called == ["charge Thanks", *called]


def test_a_setting_that_changes_between_workers_is_an_edit(start, build, monkeypatch):
    run = start(build("await charge(LIMIT)"))
    monkeypatch.setenv("MATCHING_LIMIT", "2")
    run.deploy(build("await charge(LIMIT)")).finish()
    assert run.called == ["charge 1"]


# In the next tests, `id` stands for any source of change that nothing else catches.


def held_apart(run):
    """Keep the first instance alive, so that the next has another address."""
    instance = run.load().instance
    run.evict()
    return instance


@pytest.mark.parametrize(
    "line",
    ["await charge(id(self))", "await sleep(id(self) % 10**9)", 'await child("Pay", id(self))'],
)
def test_unchanged_code_that_asks_for_something_else_blocks(build, line):
    run = Run(build(line)).start()
    first = held_apart(run)
    block = block_of(run.deploy(build(line)).load)
    assert "The code has not changed" in block.message
    assert "patched" not in block.message
    assert line_at(block) == line
    del first


@pytest.mark.parametrize(
    ("line", "blocks"),
    [
        ('await charge.options(volatile="cents")("goods", id(self))', False),
        ('await charge.options(volatile=["cents"])("goods", cents=id(self))', False),
        ('await charge.options(volatile=["at"])([{"note": {"at": id(self)}}])', False),
        ('await child("Pay", {"at": id(self)}, volatile=["at"])', False),
        ('await charge.options(volatile=["at"])({"at": 1, "to": id(self)})', True),
    ],
)
def test_only_the_values_named_volatile_may_differ(build, line, blocks):
    run = Run(build(line)).start()
    first = held_apart(run)
    if blocks:
        assert "volatile=" in block_of(run.load).message
    else:
        assert list(run.load().open_steps) == [1]
    run.evict()
    del first


def test_unchanged_code_that_orders_a_dict_differently_blocks(build):
    run = Run(build("await charge(dict.fromkeys(asyncio.order))"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("asyncio.order", "ab", raising=False)
        run.start().evict()
        patch.setattr("asyncio.order", "ba")
        assert "The code has not changed" in block_of(run.load).message


@pytest.mark.parametrize(("name", "blocks"), [("quote", True), ("tag", False)])
def test_a_set_in_another_order_blocks_only_if_the_result_could_follow_it(build, name, blocks):
    line = f"await {name}(OrderedSet(ITEMS))"  # Stands for a set under two hash seeds.
    run = Run(build(line)).start()
    run.deploy(build(line, edit=('"rope", "lamp"', '"lamp", "rope"')))
    if blocks:
        assert "a set in another order" in block_of(run.load).message
    else:
        assert run.finish().waiting == []
    run.evict()


def test_volatile_takes_names():
    with pytest.raises(UsageError, match="Name parameters or fields"):
        work.options(volatile=True)


def test_a_rollback_accepts_the_steps_of_the_build_that_it_undoes(start, build):
    old, new = build(LOOP), build(LOOP, edit=('("rope", "lamp")', '("cord", "torch")'))
    run = start(old).deploy(new)
    run.complete("charge", "rope")
    run.deploy(old).finish()
    assert run.called == ["charge rope", "charge torch"]
