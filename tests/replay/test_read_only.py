"""Validators and queries leave a cached run equal to a replayed one."""

import asyncio
import collections
import dataclasses
import functools
import itertools
import threading
import types

import msgspec
import pytest

from driftway.workflow import Workflow, query, random, update, wait_condition
from tests.replay.driver import Run
from tests.replay.support import block_of, work


@dataclasses.dataclass(slots=True)
class Slotted:
    tags: list


class Packed(msgspec.Struct, gc=False):
    count: int


class Stock(Workflow):
    def __init__(self):
        self.counts = collections.defaultdict(int, rope=1)
        self.recent = collections.OrderedDict(a=1, b=2)
        self.nested = {"rows": ([Slotted(["x"]), Packed(1)], collections.deque([1], 1))}
        self.seen, self.ids, self.rest = {1}, itertools.count(), iter([1, 2])
        self.bytes, self.total = bytearray(b"a"), 0
        self.dice, self.ready = random(), asyncio.Future()

    @functools.cached_property
    def size(self):
        return len(self.counts)

    @property
    def rows(self):
        return self.nested["rows"][0]

    @update
    def take(self, change: str, refuse: bool): ...

    @take.validator
    def check(self, change: str, refuse: bool):
        CHANGES[change](self)
        if refuse:
            raise ValueError("None left")

    @query
    def careless(self, change: str):
        CHANGES[change](self)

    @query
    def count(self):
        for counter in self.counters:
            counter.count += 1

    def tag(self):
        return [self.rows[0].tags.append(tag) for tag in "yz"]

    @query
    def through_methods(self) -> list[str]:
        self.tag()
        self.total += self.counts["ghost"] + 1
        return self.nested["rows"][0][0].tags

    @query
    def state(self) -> str:
        shown = {**vars(self), "dice": self.dice.getstate(), "rest": self.rest.__length_hint__()}
        return repr({**shown, "alarm": self.alarm.cancelled()})

    async def handle(self):
        self.alarm = asyncio.get_running_loop().call_later(60, print)
        await wait_condition(lambda: False)


UNDONE = {
    "missing key": lambda run: run.counts["ghost"],
    "cached property": lambda run: run.size,
    "order": lambda run: run.recent.move_to_end("a"),
    "deep list": lambda run: run.rows[0].tags.append("y"),
    "slot": lambda run: setattr(run.rows[0], "tags", None),
    "struct": lambda run: setattr(run.rows[1], "count", 2),
    "deque": lambda run: run.nested["rows"][1].append(2),
    "deleted": lambda run: delattr(run, "total"),
    "random": lambda run: run.dice.random(),
}
LASTING = {
    "set": lambda run: run.seen.add(2),
    "counter": lambda run: next(run.ids),
    "iterator": lambda run: next(run.rest),
    "bytes": lambda run: run.bytes.append(1),
    "timer": lambda run: run.alarm.cancel(),
    "future": lambda run: run.ready.set_result(1),
}
CHANGES = UNDONE | LASTING


@pytest.mark.parametrize("change", UNDONE)
def test_change_is_undone_without_a_replay(change):
    run = Run(Stock).start()
    execution, before = run.execution, run.query("state")
    for refuse in (True, False):
        run.update("take", change, refuse)
        assert run.query("state") == before
    run.query("careless", change)
    assert (run.query("state"), run.execution) == (before, execution)


@pytest.mark.parametrize("change", LASTING)
def test_change_that_cannot_be_undone_evicts_the_run_after_a_query_and_blocks_a_validator(change):
    run = Run(Stock).start()
    before = run.query("state")
    run.query("careless", change)
    assert run.query("state") == before
    assert "The validator of 'take'" in block_of(run.update, "take", change, True).message


METRIC = types.SimpleNamespace(lock=threading.Lock(), count=0)


def test_object_that_threads_share_keeps_its_changes():
    run = Run(Stock).start()
    metric, own = METRIC, types.SimpleNamespace(count=0)
    run.execution.instance.counters = [metric, own]
    run.query("count")
    assert (metric.count, own.count) == (1, 0)


def test_runs_own_object_is_restored_though_it_holds_a_lock():
    run = Run(Stock).start()
    own = types.SimpleNamespace(lock=threading.Lock(), count=0)
    run.execution.instance.counters = [own]
    run.query("count")
    run.query("count")
    assert own.count == 0


def test_query_answers_with_its_change_and_then_forgets_it():
    run = Run(Stock).start()
    before = run.query("state")
    assert [run.query("through_methods") for _ in range(2)] == [["x", "y", "z"]] * 2
    assert run.query("state") == before


class Row:
    looks = 0

    @property
    def __dict__(self):
        Row.looks += 1
        return {}


class Rows(Workflow):
    async def handle(self):
        self.rows = [Row()]
        await work("a")

    @query
    def measure(self, wanted):
        return [len(self.rows), wanted in self.rows, not self.rows]

    @query
    def grow(self):
        self.rows.append(None)
        return len(self.rows)


def test_query_that_only_measures_a_container_does_not_copy_it():
    run, before = Run(Rows).start(), Row.looks
    assert run.query("measure", 5) == [1, False, False]
    assert Row.looks == before
    assert [run.query("grow"), run.query("grow")] == [2, 2]
    assert Row.looks > before
