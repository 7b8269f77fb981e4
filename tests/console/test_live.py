from starlette.responses import Response

from driftway.console import live


async def test_a_page_pauses_in_proportion_to_its_cost_unless_its_state_changes(monkeypatch):
    now, pages = 0.0, live.LivePages()
    monkeypatch.setattr(live, "time", type("Clock", (), {"monotonic": lambda: now}))

    async def show():
        nonlocal now, spent
        now += 0.02
        spent += 0.02
        return Response()

    spent = 0.0
    for round in range(300):
        for tab in range(20):
            await pages.refresh(str(tab), "running", show)
        now = 2.0 * (round + 1)
    assert 0.5 < spent * live.PAUSE_FACTOR / now < 1.05
    states = ("running", "running", "completed")
    answers = [(await pages.refresh("0", state, show)).status_code for state in states]
    assert answers[1:] == [204, 200]
