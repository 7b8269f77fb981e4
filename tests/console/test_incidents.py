"""What an on-call engineer sees in a browser: live pages, counts and what needs attention."""

import asyncio
import re
from datetime import timedelta

import pytest
from playwright.async_api import expect

from driftway.release import Rollouts
from driftway.workflow import Workflow, activity, sleep
from tests.console.chromium import press
from tests.console.flows import Approval, Buggy, echo
from tests.console.support import TOKEN, serving
from tests.space import until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


@activity(queue="mail")
async def send() -> None:
    return


class Mailing(Workflow):
    async def handle(self, delay: float) -> None:
        await sleep(delay)
        await send()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    """Pauses are multiples of response times, which a busy machine would make too long."""
    for name in ("live.PAUSE_FACTOR", "site.PAUSE_FACTOR", "site.LIVE_PAUSE_FACTOR"):
        monkeypatch.setattr(f"driftway.console.{name}", 0)


@pytest.fixture
async def home(space):
    """The address of a console on an empty namespace."""
    await space.migrate()
    with serving(space) as web:
        yield str(web.base_url).rstrip("/")


def cell(row, label):
    return row.locator(f'td[data-label="{label}"]')


async def listed_by(page, link):
    """Follow a link, return the ids that it lists, and go back."""
    async with page.expect_navigation():
        await link.click()
    ids = await page.locator("#found td.id").all_inner_texts()
    await page.go_back()
    return sorted(ids)


async def test_a_run_updates_by_itself_and_leaves_the_reader_alone(page, client):
    run = await client.start("Approval", "x", id="live")
    await run.query("noted")
    await page.goto("/runs/live")
    event = page.locator("details:has(.WorkflowStarted)")
    await event.locator("summary").click()
    await page.locator("main select").focus()
    await page.locator("main select").select_option("Timer")
    await page.get_by_label("Find a run by id").fill("half-typ")
    await run.signal("decide", "go")
    await expect(page.locator(".heading .badge")).to_have_text("Completed")
    await page.keyboard.type("ed")
    await expect(page.get_by_label("Find a run by id")).to_have_value("half-typed")
    await expect(page.locator("main select")).to_have_value("Timer")
    await expect(event).to_have_attribute("open", "")
    await expect(page.locator("[data-live]")).to_have_count(0)


async def test_counts_lead_to_their_runs_and_a_drain_says_when_it_is_safe(page, space, home):
    green = "green-" + "0123456789abcdef" * 2 + "01"
    async with (
        space.client() as client,
        space.worker(Mailing, Buggy, compatibility="blue"),
        space.worker(send, queues=["mail"], compatibility="blue"),
    ):
        rollouts = Rollouts(client)
        await rollouts.promote("blue")
        await (await client.start(Mailing, 0, id="closed")).result(30)
        await client.set_limits("mail", rate=1, period=3600)
        await (await client.start(Mailing, 0, id="uses-the-rate")).result(30)
        starts = {"asleep": timedelta(days=2, hours=23, minutes=30).total_seconds(), "held": 0}
        runs = [await client.start(Mailing, delay, id=id) for id, delay in starts.items()]
        runs.append(await client.start(Buggy, "x", id="blocked"))
        await until(lambda: client.list(activity_state="held by a limit"))
        await until(lambda: client.list(status="blocked"))
        everything = ["asleep", "blocked", "held"]

        await page.goto(f"{home}/runs/asleep")
        await expect(page.locator("#waiting")).to_contain_text("in 2 d 23 h")
        await page.goto(f"{home}/workers")
        limits = page.locator("#limits tbody tr")
        await expect(cell(limits, "Rate in use")).to_have_text("1 of 1 in 1 hour")
        assert await listed_by(page, cell(limits, "Held").get_by_role("link")) == ["held"]
        mail = page.locator("#queues tr", has_text="mail")
        assert await listed_by(page, cell(mail, "Activities").get_by_role("link")) == ["held"]
        await page.goto(f"{home}/versions")
        count = page.locator("section:has(h2:text-is('Mailing')) .definitions td.num a")
        await expect(count).to_have_text("2")
        assert await listed_by(page, count) == ["asleep", "held"]
        await page.goto(home)
        assert await listed_by(page, page.get_by_role("link", name="Open runs 3")) == everything
        blocked = page.locator("#attention li", has_text="Blocked runs")
        assert await listed_by(page, blocked.get_by_role("link", name="See runs")) == ["blocked"]

        await rollouts.ramp(green, 100, queues=["default", "mail"], force=True)
        await page.set_viewport_size({"width": 1280, "height": 900})
        await page.goto(f"{home}/rollouts")
        for name in (f"Promote {green}", f"Ramp {green}"):
            await expect(page.get_by_role("link", name=name)).to_have_count(2)
        await rollouts.promote(green, queues=["default", "mail"], force=True)
        await expect(page.get_by_role("link", name="Ramp blue")).to_have_count(2)
        overflows = "all => all.filter(box => box.scrollWidth > box.clientWidth).length"
        assert await page.locator(".scroll").evaluate_all(overflows) == 0
        blue = page.locator(".waves tr:has(.tag:text-is('blue'))")
        await expect(cell(blue, "Retirable")).to_have_text(["No: 3 open runs"] * 2)
        assert await listed_by(page, cell(blue.first, "Open").get_by_role("link")) == everything
        for run in runs:
            await run.terminate()
        await expect(cell(blue, "Retirable")).to_have_text(["Yes"] * 2)


async def test_a_ramp_replaces_another_only_when_asked(page, space, home):
    async with space.client() as client:
        rollouts = Rollouts(client)
        await rollouts.promote("a", force=True)
        await rollouts.ramp("b", 10, force=True)
        await page.goto(f"{home}/actions/ramp?marker=c&percent=5&force=on")
        await press(page, "Ramp", "button")
        await expect(page.get_by_role("alert")).to_contain_text("10% of new runs get b")
        await page.get_by_label("Replace another").check()
        await press(page, "Ramp", "button")
        assert [policy.ramp for policy in await rollouts.policies()] == ["c"]


async def test_a_schedule_shows_local_ticks_and_only_its_own_runs(page, web, client):
    for _ in range(2):
        await client.schedules.create(
            "daily", "Steps", 0, 0, cron="0 6 * * *", time_zone="Asia/Tokyo"
        )
        run = await client.schedules.trigger("daily")
        await page.goto("/schedule?name=daily")
        await expect(page.locator("#upcoming p").first).to_contain_text(
            re.compile("06:00:00 JST.*21:00 UTC")
        )
        await expect(page.locator("#runs td.id")).to_have_text([run.id])
        assert await listed_by(page, page.get_by_role("link", name="All of them")) == [run.id]
        await client.schedules.delete("daily")


async def test_a_form_sent_after_signing_out_says_so_and_comes_back(page, served_space, client):
    run = await client.start("Approval", "x", id="lapsed")
    with serving(served_space, token=TOKEN) as web:

        async def sign_in():
            await page.get_by_label("Your name").fill("On call")
            await page.get_by_label("Token").fill(TOKEN)
            await press(page, "Sign in", "button")

        await page.goto(str(web.base_url.join("/actions/terminate?id=lapsed")))
        await sign_in()
        await page.get_by_label("Reason").fill("A long explanation")
        await page.context.clear_cookies()
        await press(page, "Terminate", "button")
        await expect(page.get_by_role("alert")).to_contain_text("your form was not sent")
        await sign_in()
        await expect(page.get_by_label("Reason")).to_have_value("A long explanation")
        assert (await run.describe()).status == "running"
        await expect(page.locator("#visitor")).to_have_text("On call")
        await press(page, "Sign out", "button")
        await expect(page.get_by_label("Token")).to_be_visible()


async def test_the_overview_follows_what_the_doctor_finds(page, own_space):
    space, attention = own_space, page.locator("#attention")
    await space.migrate()
    async with space.client() as client:
        async with space.worker(Approval, echo):
            poisoned = await client.start(Approval, "x", id="poisoned")
            await poisoned.query("noted")
        await space.sql(
            "INSERT INTO driftway.tasks (run_id, generation, step, key, queue, marker, name, call,"
            " crashes, fatal) SELECT id, 0, 9, id || '.9', queue, marker, 'echo', '', 3, '{x}'"
            " FROM driftway.runs"
        )
        with serving(space) as web:
            await page.goto(str(web.base_url))
            quarantine = attention.locator("li", has_text="Quarantine")
            assert await listed_by(page, quarantine.get_by_role("link", name="See runs")) == [
                "poisoned"
            ]
            await Rollouts(client).promote("ghost", force=True)
            await client.schedules.create("often", Approval, "x", every=60)
            await space.sql("UPDATE driftway.schedules SET due_at = now()")
            await asyncio.to_thread(space.servers.redis.stop)
            await expect(attention).to_contain_text("get the marker ghost, which no live worker")
            await expect(attention.get_by_role("link", name="often")).to_be_visible()
            await expect(attention).to_contain_text(re.compile(r"Unreachable\s+Redis"))

            await asyncio.to_thread(space.servers.postgres.stop)
            await expect(page.locator("#stale")).to_contain_text("not updating", timeout=60_000)
            await asyncio.to_thread(space.servers.postgres.start)
            assert (await asyncio.to_thread(web.get, "/")).status_code == 200
            await expect(page.locator("#stale")).to_be_hidden()
