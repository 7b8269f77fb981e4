"""The order of a decoded set, in runs of today and in runs that began under scheduling 1."""

import pytest

from driftway.replay import Blocked
from driftway.workflow import Workflow, activity
from tests.replay.driver import Run, decoded

WORDS = [f"word-{number}" for number in range(20)]


@activity
async def price(sku: str | int) -> None: ...


@activity
async def quote(skus: set[str]) -> list[str]: ...


class Prices(Workflow):
    async def handle(self, skus: set[str]):
        for sku in skus:
            await price(sku)


class Numbers(Workflow):
    async def handle(self, skus: set[int]):
        return list(skus)


class Quotes(Workflow):
    async def handle(self, skus: list[str]):
        unique = set(skus)
        return dict(zip(unique, await quote(unique), strict=True))


def test_an_activity_sees_a_set_in_the_order_that_the_workflow_does():
    run = Run(Quotes, cache=False).start(WORDS)
    run.complete("quote", result=decoded(run.open[0].args)[0])
    assert run.result == {word: word for word in WORDS}


@pytest.mark.parametrize(("scheduling", "order"), [(1, [8, 1, 10, 2]), (2, [1, 10, 2, 8])])
def test_only_an_older_run_keeps_the_built_in_order(scheduling, order):
    assert Run(Numbers).start([1, 10, 2, 8], scheduling=scheduling).result == order


def test_an_older_run_blocks_at_the_first_step_under_another_seed():
    run = Run(Prices).start(WORDS, scheduling=1).without_origins()
    first, second, *_ = set(WORDS)
    assert run.reload() and run.waiting == [f"price {first}"]
    run.rows = [(at, text.replace(f'["{first}"]', f'["{second}"]')) for at, text in run.rows]
    with pytest.raises(Blocked, match="PYTHONHASHSEED"):
        run.reload()
