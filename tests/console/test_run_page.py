"""In a browser: finding a run, and seeing why it is stuck or has failed."""

import asyncio
import shutil

import pytest
from playwright.async_api import expect

from driftway.client import RunBlockedError, RunFailedError
from tests.console.chromium import press
from tests.e2e.inspecting import stuck
from tests.space import PATIENCE, Space, until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]  # The first may fetch Chromium.

CHAIN = """
from driftway.workflow import Workflow, continue_as_new, patched, signal, wait_condition

class Chain(Workflow):
    async def handle(self, left: int) -> None:
        if left:
            continue_as_new(left - 1)

class Review(Workflow):
    stage = 0

    @signal
    def advance(self) -> None:
        self.stage += 1

    async def handle(self) -> None:
        await wait_condition(lambda: self.stage >= 1)
        # The change goes here.
        await wait_condition(lambda: self.stage >= 2)
"""


@pytest.fixture(scope="module")
def served_space(shared_servers, tmp_path_factory):
    with Space(shared_servers, tmp_path_factory.mktemp("run_page")) as space:
        shutil.copy(stuck.__file__, space.folder)
        asyncio.run(space.spawn("stuck"))
        yield space


async def test_a_run_shows_its_stack_and_progress_and_takes_messages_by_form(page, client):
    run = await client.start("Shipment", id="ship")
    await page.goto("/runs/ship")
    await expect(page.locator("#stack")).to_contain_text("Task-1 waits for a condition, and times")
    await expect(page.locator("#stack")).to_contain_text("lambda: self.approved,")
    await expect(page.locator("#waiting")).to_contain_text("A condition, which times out in")
    await expect(page.locator("#waiting")).to_contain_text('{"copied": 41}')

    await press(page, "Update add")
    await page.get_by_label("parcel.label").fill('12 "mugs"')
    await page.get_by_label("parcel.weight").fill("heavy")
    await page.get_by_label("parcel.speed").select_option("FAST")
    await page.get_by_label("copies").fill(" 2 ")
    await press(page, "Send", "button")
    await expect(page.get_by_role("alert")).to_contain_text("parcel.weight is 'heavy'. Give a")
    await page.get_by_label("parcel.weight").fill("1.5")
    for _ in range(2):
        await press(page, "Send", "button")
        await expect(page.locator("#answer")).to_have_text("2")
    parcel = {"label": '12 "mugs"', "weight": 1.5, "speed": "fast", "fragile": False}
    assert await run.query("contents") == [parcel] * 2

    await press(page, "Go back")
    await press(page, "Signal hold")
    await press(page, "Send", "button")
    await expect(page.locator("#stack")).to_contain_text("signal hold waits for a timer")
    assert [entry.action for entry in (await run.describe()).actions] == ["signal", "update"]
    await press(page, "Query contents")
    await press(page, "Ask", "button")
    await expect(page.locator("#answer")).to_contain_text('"speed": "fast"')


async def test_a_blocked_run_shows_its_stack(page, client):
    run = await client.start("Ratio", 1, id="blocked")
    await run.signal("divide", 0)
    with pytest.raises(RunBlockedError):
        await run.result(PATIENCE)
    await page.goto("/runs/blocked")
    await expect(page.locator("#block")).to_contain_text("ZeroDivisionError")
    await expect(page.locator("#stack")).to_contain_text("in Ratio.handle")


async def test_a_failed_child_its_root_cause_and_the_undo_stand_out_among_sixty(page, client):
    text = "long " * 2000
    run = await client.start("Batch", text, 0, id="batch")
    with pytest.raises(RunFailedError):
        await run.result(PATIENCE)
    snapshot = await client.admin.snapshot("batch")

    async def waiter_has_closed():
        return "cancelled" in await snapshot.child_counts()

    await until(waiter_has_closed)
    await page.goto("/runs/batch")
    await expect(page.locator("#failure strong").first).to_have_text("ZeroDivisionError")
    await expect(page.locator("#failure details[open]")).to_contain_text("1 / (number - 57)")
    await expect(page.locator("#children header")).to_contain_text("1 failed · 59 completed")
    await expect(page.locator("#children .badge").first).to_have_text("Failed")
    await expect(page.locator(".lane", has_text="undo")).to_contain_text("double")
    await expect(page.locator("#events")).to_contain_text("undo: double(0)")
    await expect(page.locator("#events .ChildFailed")).to_have_count(1)
    for _ in range(2):
        await press(page, "More children")
    await expect(page.locator("#children tbody tr")).to_have_count(11)
    await page.locator("#input").get_by_text("The whole value as JSON").click()
    await expect(page.locator("body")).to_contain_text(f'["{text}",0]')


async def test_a_child_that_closing_cancelled_a_sent_signal_and_a_plain_task_read_well(
    page, client
):
    await (await client.start("Batch", "", 59, id="short")).result(PATIENCE)
    snapshot = await client.admin.snapshot("short")

    async def waiter_has_closed():
        return "cancelled" in await snapshot.child_counts()

    await until(waiter_has_closed)
    await page.goto("/runs/short")
    await expect(page.locator(".lane", has_text="childWaiter")).to_contain_text("cancelled")
    await expect(page.locator(".lane", has_text="send")).to_contain_text("nudge to Waiter-")
    await expect(page.locator("#events")).to_contain_text('nudge("hello") to Waiter-')

    task = await client.start("weigh", id="task", kwargs={"number": 57})
    with pytest.raises(RunFailedError):
        await task.result(PATIENCE)
    await page.goto("/runs/task")
    await expect(page.locator("main")).to_contain_text("Plain task")
    await expect(page.locator("#failure details[open]")).to_contain_text("1 / (number - 57)")
    await expect(page.locator("#events")).to_contain_text("weigh(number=57)")
    await expect(page.locator("#failure")).not_to_contain_text("driftway/worker")


async def search(page, text):
    await page.locator("#search").fill(text)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def test_search_puts_an_exact_id_or_a_run_id_first(page, served_space, client):
    worker = await served_space.spawn(served_space.write("chain", CHAIN))
    await (await client.start("Chain", 7, id="order-1")).result(PATIENCE)
    await worker.stop()
    generations = [f"order-1 generation {n}" for n in range(7, -1, -1)]
    await page.goto("/runs?type=Chain")
    await expect(page.locator("#found td.id")).to_have_text(generations)
    await asyncio.gather(*(client.start("Chain", 0, id=f"order-{n}") for n in range(100, 200)))
    await page.goto("/runs")
    await search(page, " order-1 ")
    await expect(page.locator("#exact td.id")).to_have_text(generations[:5])
    await press(page, "All its runs")
    await expect(page.locator("#found td.id")).to_have_text(generations)

    first_page = await client.list(id="order-1", limit=3)
    rest = await client.list(id="order-1", before=first_page[-1].cursor)
    assert [run.generation for run in first_page + rest] == list(range(7, -1, -1))
    await search(page, first_page[1].run_id.upper())
    await expect(page.locator("#exact td.id")).to_have_text(["order-1 generation 6"])


async def test_versions_tells_the_old_branch_from_not_reached(page, served_space, client):
    async def start(id, stage):
        run = await client.start("Review", id=id)
        for _ in range(stage):
            await run.signal("advance")

        async def is_waiting():
            return f">= {stage + 1}" in str(await run.stack())

        await until(is_waiting)
        return run

    worker = await served_space.spawn(served_space.write("unpatched", CHAIN))
    await start("old-early", 0)
    await start("old-past", 1)
    late = await start("old-late", 0)
    await worker.stop()
    source = CHAIN.replace("# The change goes here.", 'patched("audit")')
    await served_space.spawn(served_space.write("with_patch", source))
    await late.signal("advance")
    await start("new-past", 1)
    await start("new-early", 0)

    for label, ids in {
        "Not reached: 1 run": ["new-early"],
        "Version 1: 1 run": ["new-past"],
        "Began on code without it: 3 runs": ["old-late", "old-past", "old-early"],
    }.items():
        await page.goto("/versions")
        await press(page, label)
        await expect(page.locator("#found td.id")).to_have_text(ids)
    await page.goto("/versions")
    replayed = page.locator(".older details")
    await expect(replayed.filter(has_text="not reached: 1 run")).to_contain_text("old-early")
    await expect(replayed.filter(has_text="old branch (-1): 2 runs")).to_contain_text(
        "old-late, old-past"
    )
