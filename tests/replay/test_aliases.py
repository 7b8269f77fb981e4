"""Activities and handlers that were renamed, and keep their earlier names as aliases."""

import pytest

from driftway.definition import App
from driftway.model.errors import DefinitionError, UsageError
from driftway.workflow import Workflow, activity, query, signal, update, wait_condition
from tests.replay.driver import decoded


@activity
async def bill(amount: int) -> None: ...


@activity(aliases=["bill"])
async def charge(amount: int) -> None: ...


class Before(Workflow, name="Till"):
    total = 0

    @signal
    def put(self, amount: int):
        self.total += amount

    async def handle(self):
        await bill(1)
        await wait_condition(lambda: self.total > 5)
        await bill(self.total)


class After(Workflow, name="Till"):
    total = 0

    @signal(aliases=["put"])
    def add(self, amount: int):
        self.total += amount

    @update(aliases=["twice"])
    def double(self) -> int:
        self.total *= 2
        return self.total

    @query(aliases=["sum"])
    def balance(self) -> int:
        return self.total

    async def handle(self):
        await charge.options(timeout=5)(1)
        await wait_condition(lambda: self.total > 5)
        await charge(self.total)


def test_old_history_replays_and_old_senders_still_work(start):
    run = start(Before)
    run.signal("put", 1)
    run.deploy(After).complete("bill")
    run.signal("put", 1)
    run.signal("add", 1)
    assert decoded(run.update("twice")[0].result) == run.query("sum") == 6
    assert run.called == ["bill 1", "charge 6"]


def test_an_app_serves_the_tasks_of_an_alias():
    assert dict(App.of(charge).activities) == {"charge": charge, "bill": charge}


def test_an_alias_may_not_be_the_name_of_something_else():
    class Clash(After):
        @signal
        def put(self): ...

    with pytest.raises(DefinitionError, match="Two activities are named 'bill'"):
        App.of(bill, charge)
    with pytest.raises(DefinitionError, match="two signal handlers are named 'put'"):
        App.of(Clash)


def test_one_string_is_not_read_as_a_list_of_letters():
    with pytest.raises(UsageError, match="Give a list of names"):
        activity(aliases="bill")(charge.fn)
