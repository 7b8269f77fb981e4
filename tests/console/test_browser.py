import re

import pytest
from playwright.async_api import expect

from driftway.release import Rollouts
from driftway.store.reads import lists
from tests.console.chromium import press
from tests.console.support import MARKUP, TOKEN, serving

pytestmark = pytest.mark.timeout(600)  # The first may have to fetch Chromium.

IDS = ["a/b//c/", "/lead", "two words", ".", "..", "../x", "a/./b", "100%", "%2F", "a?b=c#d+e"]
IDS += ["back\\slash", "заказ/注文/طلب 🌊", MARKUP]


@pytest.mark.long
async def test_an_operator_finds_a_run_sees_its_drift_signals_it_and_promotes(
    page, served_space, client
):
    run = await client.start("Approval", "Tide tables", id="pub-7")
    await client.start("Approval", "Another", id="other")
    await run.query("noted")
    old = (await run.describe()).workflow_definition_fingerprint
    source = (served_space.folder / "flows.py").read_text().replace("7 * 86400", "8 * 86400")
    await served_space.spawn(served_space.write("flows_b", source), marker="build-b")

    await page.goto("/")
    await page.keyboard.press("/")
    await page.keyboard.type("pub-")
    await page.keyboard.press("Enter")
    await expect(page.locator("#found td.id")).to_have_text(["pub-7"])
    await press(page, "pub-7")
    await expect(page.locator("#compatibility")).to_have_text("build-a")
    await expect(page.locator("#markers td")).to_have_text(["fraud-check", "2", "-1", "2"])
    await expect(page.locator("#fingerprint")).to_have_text(old)
    await expect(page.locator("#matches")).to_have_text("false")
    new = await page.locator("#current-fingerprint").inner_text()

    await press(page, "Signal")
    await page.get_by_label("Handler").fill("decide")
    await page.get_by_label("Arguments").fill('{"approved": true}')
    await press(page, "Signal", "button")
    await expect(page.get_by_role("status")).to_have_text("Signal sent.")
    assert await run.result(30) == {"approved": True}

    await press(page, "Rollouts")
    await press(page, "Promote build-b")
    assert await Rollouts(client).policies() == []
    await press(page, "Promote", "button")
    await expect(page.locator(".waves tr", has_text="build-b")).to_contain_text("100%")
    later = await client.start("Approval", "Later")
    await later.query("noted")
    found = await later.describe()
    assert (found.compatibility, found.workflow_definition_fingerprint) == ("build-b", new)


@pytest.mark.long
async def test_odd_ids_link_to_their_runs_and_markup_stays_text(page, client):
    for id in IDS:
        await client.start("Odd", MARKUP, id=id)
    await page.goto("/runs?type=Odd")
    links = await page.locator("td.id a").evaluate_all("all => all.map(a => [a.innerText, a.href])")
    assert [text for text, _ in links] == IDS[::-1]
    for id, address in links:
        await page.goto(address)
        assert await page.locator("h1").inner_text() == id
        assert await page.locator("#planted, main img").count() == 0


async def test_a_search_that_runs_out_of_time_goes_on_by_itself(page, client, monkeypatch):
    monkeypatch.setattr(lists, "SCAN_BATCH", 3)
    monkeypatch.setattr("driftway.console.pages.runs.SEARCH_SECONDS", 0)
    for number in range(16):
        await client.start("Common" if number % 7 else "Rare", id=f"n-{number}")
    await page.goto("/runs?type=Rare")
    await expect(page.locator("#found footer a")).to_have_count(0)
    await expect(page.locator("td.id")).to_have_text(["n-14", "n-7", "n-0"])


async def test_counts_that_come_late_fill_the_page_in(page, served_space, monkeypatch):
    monkeypatch.setattr("driftway.console.cached_counts.WAIT_SECONDS", 0)
    with serving(served_space) as web:
        first = await page.goto(str(web.base_url.join("/versions")))
        assert "Counting the runs" in await first.text()
        await expect(page.get_by_role("heading", name="Approval")).to_be_visible()


async def test_signing_in_leads_to_the_page_that_was_asked_for(page, served_space):
    with serving(served_space, token=TOKEN) as web:
        await page.goto(str(web.base_url.join("/runs?status=failed")))
        await page.get_by_label("Your name").fill("On call")
        await page.get_by_label("Token").fill(TOKEN)
        await press(page, "Sign in", "button")
        await expect(page).to_have_url(re.compile(r"/runs\?status=failed$"))
        await expect(page.locator("h1")).to_have_text("Runs")


async def test_a_run_page_shows_the_latest_items_of_its_stream_as_they_come(page, client):
    run = await client.start("Dictation", 1200, id="dictation")
    await anext(run.stream())
    await page.set_viewport_size({"width": 1280, "height": 1200})
    await page.goto("/runs/dictation")
    await expect(page.locator("#stream code")).to_have_count(1000)
    await expect(page.locator("#stream .age")).to_have_text("Live · the latest 1,000 items")
    await run.signal("say", f"Hello {MARKUP}")
    await expect(page.locator("#stream .age")).to_contain_text("The run has closed")
    await expect(page.locator("#stream .superseded .items")).to_have_text("Hello")
    await expect(page.locator("#stream [data-attempt='2'] .items")).to_have_text(f"Hello {MARKUP}")
    await expect(page.locator("#stream .items > *")).to_have_count(1000)
    await expect(page.locator("#stream .items").last).to_be_in_viewport()
