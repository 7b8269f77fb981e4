from contextlib import suppress

import pytest

from driftway.client import RunBlockedError, RunFailedError
from driftway.console.links import link, run_link
from driftway.release import Rollouts
from tests.console.flows import Approval, echo
from tests.console.support import MARKUP, Page, serving
from tests.space import signal_unchecked, until


async def settled(client, *args, **options):
    run = await client.start(*args, **options)
    with suppress(RunFailedError, RunBlockedError):
        await run.result(30)
    return run


async def waiting(client, id, subject="x"):
    run = await client.start("Approval", subject, id=id, reuse="always")

    async def has_timer():
        return (await run.describe()).pending_timers

    await until(has_timer)
    return run


def act(web, name, id=None, /, **form):
    return web.post(link(f"/actions/{name}", id=id), data=form)


async def test_markup_in_ids_payloads_names_and_errors_shows_as_text(web, client):
    approval = await waiting(client, MARKUP, MARKUP)
    await signal_unchecked(client, approval.id, MARKUP, MARKUP)
    await approval.query("noted")
    await settled(client, "Failing", MARKUP, id="failing")
    await settled(client, "Buggy", MARKUP, id="buggy")
    route = "<b/id=planted>"
    unread = await client.start(MARKUP, id="unread", queue=route, compatibility=route)
    await unread.signal(MARKUP, MARKUP)
    addresses = [run_link(id) for id in (MARKUP, "failing", "buggy", "unread")]
    addresses += ["/", "/runs", "/versions", "/rollouts", "/workers"]
    addresses += [link("/runs", id_prefix=MARKUP), link("/actions/signal", id=MARKUP, args=MARKUP)]
    for address in addresses:
        page = await until(lambda a=address: "planted" in (p := Page(web.get(a))).text and p)
        assert page.all("b", id="planted") == page.all("img", src="x") == [], address
    assert MARKUP in Page(web.get(run_link("failing"))).text
    assert not Page(web.get(run_link(f"{MARKUP}?")), 404).all("b", id="planted")


async def test_a_failed_or_retrying_activity_shows_its_own_traceback_as_text(web, client):
    await settled(client, "Failing", MARKUP, id="traced-failed")
    await client.start("Retrying", MARKUP, id="traced-retrying")
    for id in ("traced-failed", "traced-retrying"):
        page = await until(lambda i=id: "in refuse" in (p := Page(web.get(run_link(i)))).text and p)
        assert page.all("b", id="planted") == []
    await client.run("traced-retrying").terminate()


async def test_an_open_run_shows_what_it_waits_for_and_its_rejected_messages(web, client):
    run = await waiting(client, "open", [{}, {"type": "TimerFired", "step": 2}])
    await signal_unchecked(client, run.id, "misspelt", 1)

    page = await until(lambda: "Rejected messages" in (p := Page(web.get("/runs/open"))).text and p)
    assert "Due in 7 d" in page.text or "Due in 6 d" in page.text
    assert 'Input[[{}, {"type": "TimerFired", "step": 2}]]' in page.text
    assert "Rejected messages signal misspelt (set aside)" in page.text
    assert "workflow_definition_matches_current true" in page.text
    assert [svg["class"] for svg in page.all("svg", height="28")] == [
        "version instant",
        "activity completed",
        "timeout open",
    ]


async def test_a_blocked_run_shows_its_cause_place_and_cure(web, client):
    block = (await (await settled(client, "Buggy", "oops", id="stuck")).describe()).block
    text = Page(web.get("/runs/stuck")).text
    assert f"Blocked by KeyError{block.location}" in text and "flows.py:" in block.location
    assert "The cure" in text
    assert act(web, "repair", "stuck").status_code == 303


async def test_parents_children_continuations_and_reused_ids_are_linked(web, client):
    first = await settled(client, "Family", True, id="family")
    last = await first.describe()
    await waiting(client, "family")
    assert "Approval" in Page(web.get("/runs/family")).text

    def follow(page, wanted):
        [address] = {a["href"] for a in page.all("a") if wanted(a["href"])}
        return Page(web.get(address))

    chain = last.run_id.removesuffix(".1")
    page = Page(web.get(run_link("family", run=last.run_id)))
    assert '"last"' in page.text
    page = follow(page, lambda address: address == run_link("family", run=chain))
    assert "Continued asGeneration 1" in page.text
    [child] = [run for run in await client.list(type="Steps") if run.parent_id == "family"]
    page = follow(page, lambda address: address == run_link(child.id, run=child.run_id))
    assert "Continued as" in follow(page, lambda a: a == run_link("family", run=chain)).text
    # An action on the closed run must not reach the open one that has its id now.
    assert web.post(link("/actions/terminate", id="family", run=chain)).status_code == 409
    assert (await client.run("family").describe()).status == "running"


@pytest.mark.parametrize("kind", ["", "ActivityCompleted"])
@pytest.mark.parametrize("most_bytes", [2**20, 1500])
async def test_paging_either_way_meets_each_event_once(web, client, monkeypatch, kind, most_bytes):
    monkeypatch.setattr("driftway.console.pages.run.PAGE_SIZE", 17)
    monkeypatch.setattr("driftway.client.history_pages.STEP_SEARCH_SECONDS", 30)
    monkeypatch.setattr("driftway.store.reads.history_pages.BATCH_BYTES", most_bytes)
    run = await settled(client, "Steps", 20, 40)
    expected = [item.turn for item in await run.history() if item.type.startswith(kind)]
    for start, rel, order in (({"from": 1}, "next", 1), ({}, "prev", -1)):
        address, places = run_link(run.id, events=kind, **start), []
        while address:
            page = Page(web.get(address))
            places += [each["id"] for each in page.all("details")][::order]
            assert "step 2" not in page.text, "a step that began on another page has no name"
            address = page.link(rel)
        assert len(set(places)) == len(places)
        assert [int(place[1:].split(".")[0]) for place in places[::order]] == expected


async def test_a_large_payload_is_cut_on_the_page_and_whole_in_its_event(web, client):
    await waiting(client, "large", "é" * 20_000)
    page = web.get("/runs/large")
    assert len(page.content) < 40_000 and "cut from 40,004 bytes" in page.text
    assert web.get("/event?id=large&at=1.0").json()["args"] == ["é" * 20_000]


async def test_a_payload_in_a_blob_can_be_downloaded_from_its_event(web, client):
    await waiting(client, "blob", "x" * 100_000)
    links = [each["href"] for each in Page(web.get("/runs/blob")).all("a")]
    address = next(link for link in links if link.startswith("/blob?"))
    assert web.get(address).json() == ["x" * 100_000]


async def test_actions_on_a_run(web, client):
    run = await waiting(client, "acted")
    for args in ("1.50", "1.50", '\ufeff "two"\r\n'):  # The second is the first form, sent again.
        assert act(web, "signal", "acted", name=" note ", args=args, nonce="n").status_code == 303
    assert 'Answer[1.5, "two"]' in Page(act(web, "query", "acted", name="noted")).text
    assert "not blocked" in Page(act(web, "repair", "acted"), 409).text
    act(web, "cancel", "acted", reason="Enough")
    with pytest.raises(RunFailedError, match="cancelled: Enough"):
        await run.result(30)
    assert "has closed" in Page(act(web, "terminate", "acted"), 409).text
    run = await waiting(client, "acted")
    act(web, "terminate", "acted", reason="Now")
    with pytest.raises(RunFailedError, match="terminated: Now"):
        await run.result(30)


async def test_bad_arguments_are_explained_and_kept_in_the_form(web, client):
    run = await waiting(client, "typed")
    for args in ("{'a': 1}", "NaN", "1e999", "1], [2", "[" * 200 + "]" * 200, "[" * 9**5):
        page = Page(act(web, "signal", "typed", name="note", args=args), 400)
        assert page.all("p", role="alert") and args in page.text
    assert await run.query("noted") == []


async def test_bad_addresses_are_explained(web, client):
    await waiting(client, "addressed")
    refused = ["/runs?status=done", "/runs?version=1", "/runs?change=c&version=x", "/runs/%00"]
    refused += ["/runs?before=x", "/runs?type=%00", "/?period=1y", "/actions/signal", "/event"]
    refused += [f"/runs/addressed?{query}" for query in ("from=x", "until=0", "events=x", "run=x")]
    missing = ["/runs/none", "/actions/x", "/static/x", "/event?id=addressed&at=99"]
    for addresses, status in ((refused, 400), (missing, 404)):
        for address in addresses:
            assert Page(web.get(address), status).all("p", role="alert"), address
    for query in (f"from={10**30}", f"until={10**30}.{10**30}", "events=+timer"):
        assert web.get(f"/runs/addressed?{query}").status_code == 200


async def test_overview_versions_and_waves_count_what_is_there(space):
    await space.migrate()
    async with space.client(compatibility="old") as client:
        async with space.worker(Approval, echo):
            pass
        await Rollouts(client).promote("old", force=True)
        runs = [await client.start("Approval", "x") for _ in range(4)]
        await space.sql("UPDATE driftway.runs SET due_at = now() - interval '10 minutes'")
        await space.sql(
            "UPDATE driftway.runs SET versions = '{\"c\": 2}' WHERE workflow_id = $1", runs[0].id
        )
        with serving(space) as web:

            async def shows(address, *texts):
                await until(lambda: all(t in Page(web.get(address)).text for t in texts), texts)

            await shows("/", "No live worker can take Approval", runs[0].id, "4 started")
            await shows("/versions", "Not reached: 3 runs", "Version 2: 1 run", "fraud-check")
            assert "No live worker" in Page(act(web, "promote", marker="new"), 409).text
            act(web, "ramp", marker="new", percent=" 12.5% ", force="on")
            await shows("/rollouts", "12.5% of new runs get new", "87.5%", "(console)")
            [policy] = await Rollouts(client).policies()
            assert f"change={policy.change}" in web.get("/rollouts").text
            act(web, "rollback", change=policy.change)
            assert "no longer" in Page(act(web, "rollback", change=policy.change), 409).text
            assert (await Rollouts(client).policies())[0].ramp is None
            act(web, "promote", marker="new", force="on")
            await runs[0].terminate()
            await shows("/rollouts", "1 of 4 closed")
