"""The search through a workflow's futures, with no server."""

import asyncio

from driftway.definition import define
from driftway.release import check_histories
from driftway.release.lookahead.explorer import Explorer, new_run
from driftway.workflow import ActivityError, Workflow, activity, side_effect, signal, wait_condition

RAN = []


@activity
async def quote(item: str) -> int:
    RAN.append("quote")
    return 1


@activity
async def notify(why: str) -> None:
    RAN.append("notify")


def draw() -> int:
    RAN.append("draw")
    return 4


class Purchase(Workflow):
    legal = finance = security = False

    @signal
    def sign(self, team: str) -> None:
        self.legal |= team == "legal"
        self.finance |= team == "finance"
        self.security |= team == "security"

    async def handle(self, item: str) -> int:
        try:
            price = await quote(item)
        except ActivityError:
            await notify("no quote")
            return 0
        if price > 5000:
            await notify("expensive")
        try:
            async with asyncio.timeout(3600):
                await wait_condition(lambda: self.legal and self.finance and self.security)
        except TimeoutError:
            await notify("late")
        except asyncio.CancelledError:
            await notify("cancelled")
            raise
        else:
            await notify("signed")
        return side_effect(draw)


def explore(**options):
    definition = define(Purchase)
    explorer = Explorer(definition, **options)
    return explorer, list(explorer.explore([new_run(definition)]))


def test_the_search_takes_every_branch_and_runs_no_activity_or_side_effect():
    explorer, found = explore()
    last_events = (event for r in found for event in r.run.turns[-1].events)
    reasons = {bytes(e.args) for e in last_events if getattr(e, "name", "") == "notify"}
    expected = ("no quote", "expensive", "late", "cancelled", "signed")
    assert reasons == {f'["{reason}"]'.encode() for reason in expected}
    assert {r.run.status for r in found} == {"running", "completed", "failed", "cancelled"}
    assert not RAN
    assert not explorer.exhausted
    assert check_histories([r.run for r in found if r.new], Purchase, strict=True).ok


def test_the_search_is_repeatable_and_stops_at_its_limit():
    (explorer, first), (_, second) = explore(moves=12), explore(moves=12)
    assert [r.run for r in first] == [r.run for r in second]
    assert len(first) == 12
    assert explorer.exhausted
