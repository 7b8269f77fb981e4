import asyncio
import re

from tests.console.support import MARKUP, Page, serving
from tests.e2e.flow_control import jobs
from tests.space import until


async def test_an_operator_sees_the_limits_and_what_each_activity_waits_for(space, client, log):
    await client.set_limits("default", rate=1200, period=60)
    async with space.worker(jobs, drain=0):
        keyed = await client.start(jobs.Batch, log, [MARKUP, MARKUP], 30, id="keyed")
        asked = await client.start(jobs.Ask, f"{log}2", "later", {"timeout": 7200}, id="asked")

        async def states():
            described = [await run.describe() for run in (keyed, asked)]
            return sorted(a.state for each in described for a in each.pending_activities)

        async def settled():
            return await states() == ["held by a limit", "running", "to be completed from outside"]

        await until(settled)

        def look():
            with serving(space) as web:
                # A page is sent without the counts that are not ready yet.
                asyncio.run(until(lambda: 'id="limits"' in web.get("/workers").text))
                return [Page(web.get(path)) for path in ("/workers", "/runs/keyed", "/runs/asked")]

        workers, keyed_page, asked_page = await asyncio.to_thread(look)
    assert re.search(r"default 1 .*\N{EN DASH} \d+ of 1,200 in 1 minute 1 1", workers.text)
    assert f"held by a limit · attempt 1 · queue default · key {MARKUP}" in keyed_page.text
    assert keyed_page.all("b", id="planted") == []
    assert "to be completed from outside · attempt 1, times out in" in asked_page.text
