import pytest

from driftway.console.links import link
from tests.console.support import MARKUP, Page, serving


@pytest.fixture
def web(space, client):
    with serving(space) as web:
        web.follow_redirects = True
        yield web


def href(page, start):
    return next(a["href"] for a in page.all("a") if a["href"].startswith(start))


async def test_a_schedule_is_made_and_operated_and_its_name_stays_text(web, client):
    form = {"name": MARKUP, "type": "Job", "args": "5", "cron": "61 * * * *", "overlap": "Skip"}
    assert "No worker has loaded" in Page(web.post("/actions/create-schedule", data=form), 400).text
    form["force"] = "on"
    assert "bad minute" in Page(web.post("/actions/create-schedule", data=form), 400).text
    listed = Page(web.post("/actions/create-schedule", data=form | {"cron": "0 6 * * *"}))
    assert f"{MARKUP} Job 0 6 * * * (UTC)" in listed.text

    page = Page(web.get(href(listed, "/schedule?")))
    for action in ("pause", "trigger", "resume", "delete"):
        address = href(page, f"/actions/{action}")
        asked = Page(web.get(address))
        page = Page(web.post(address))
        assert MARKUP in asked.text
        assert asked.all("b", id="planted") == page.all("b", id="planted") == []
    assert "No schedules" in page.text
    [run] = await client.list(attributes={"schedule": MARKUP})
    assert (await client.run(run.id).describe()).args == [5]
    Page(web.get(link("/schedule", name=MARKUP)), 404)


async def test_runs_are_found_by_attribute_and_only_those_counted_are_cancelled(web, client):
    async def start(id, total):
        await client.start("Job", id=id, delay=3600, attributes={"firm": "A, B", "total": total})

    for id, total in (("small", 5), ("large", 500)):
        await start(id, total)
    run = Page(web.get("/runs/small"))
    assert "Delayed until" in run.text and "Its start, due" in run.text
    assert "large" in Page(web.get(href(run, "/runs?attributes=firm"))).text
    assert "has no value" in Page(web.get("/runs?attributes=firm"), 400).text
    assert "at least one filter" in Page(web.post("/actions/batch/cancel"), 400).text

    found = Page(web.get(link("/runs", attributes='firm="A, B", total > 99')))
    assert "large" in found.text and "small" not in found.text
    assert "No open run" in Page(web.get(href(found, "/actions/batch/repair"))).text
    for action, more in (("signal", {"name": "note"}), ("cancel", {})):
        address = href(found, f"/actions/batch/{action}")
        asked = Page(web.get(address))
        assert "1 open run matches" in asked.text
        assert 'Attributes firm="A, B", total > 99' in asked.text
        if action == "cancel":
            await start("later", 700)
        form = {field["name"]: field["value"] for field in asked.all("input", type="hidden")}
        assert f"1 run got the {action}" in Page(web.post(address, data=form | more)).text
    # A delayed run that is cancelled with a signal waiting begins at once, to get both.
    delayed = {run.id: run.delayed for run in await client.list()}
    assert delayed == {"small": True, "large": False, "later": True}


@pytest.mark.parametrize("text", ['27" screen, black', 'a", b="c', '""', MARKUP])
async def test_a_schedule_shows_its_attributes_and_links_to_runs_through_quotes(web, client, text):
    await client.schedules.create(text, "Job", every=3600, attributes={"item": text})
    run = await client.schedules.trigger(text)
    page = Page(web.get(link("/schedule", name=text)))
    assert page.all("b", id="planted") == []
    for key in ("schedule", "item"):
        assert run.id in Page(web.get(href(page, f"/runs?attributes={key}"))).text


async def test_the_schedule_form_offers_its_policies_and_keeps_those_chosen(web):
    page = Page(web.post("/actions/create-schedule", data={"overlap": "wait"}), 400)
    options = {option["value"]: "selected" in option for option in page.all("option")}
    assert options == {"allow": False, "skip": False, "wait": True, "all": False, "latest": False}
