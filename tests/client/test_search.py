import itertools
import random

import pytest

from driftway.store.reads import lists


@pytest.mark.parametrize("few", [0, 1000])
async def test_a_bounded_search_finds_what_the_list_does(space, monkeypatch, few):
    monkeypatch.setattr(lists, "MAX_CANDIDATES", few)
    monkeypatch.setattr(lists, "SCAN_BATCH", 7)
    await space.migrate()
    choose = random.Random(7).choice
    async with space.client() as client:
        ids = [f"{choose(['a', 'a%', 'a_', 'A', 'é'])}{number}" for number in range(40)]
        for id in ids:
            run = await client.start(choose("TU"), id=id, queue=choose("pq"))
            if choose([True, False]):
                await run.terminate()
        for prefix in ("a", "a%", "a_", "é", "z"):
            found = [run.id for run in await client.list(id_prefix=prefix)]
            assert found == [id for id in reversed(ids) if id.startswith(prefix)]
        mixes = itertools.product([None, "running", "terminated"], [None, "p"], [None, "a"])
        for status, queue, prefix in mixes:
            given = {"status": status, "queue": queue, "id_prefix": prefix}
            keys, before = [], None
            while True:
                page = await client.admin.search(before=before, limit=3, within=0, **given)
                keys += [run.cursor for run in page.runs]
                if (before := page.next) is None:
                    break
            assert keys == [run.cursor for run in await client.list(**given)] != []
