"""`dw schedule:*`, `dw batch:*`, and the options for delays and attributes."""

import asyncio
import io
import sys

import pytest

from tests.cli.conftest import bare_dw  # noqa: F401


@pytest.fixture
def dw(bare_dw, space, monkeypatch):  # noqa: F811
    asyncio.run(space.migrate())
    for name, value in space.env().items():
        monkeypatch.setenv(name, value)
    return bare_dw


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_schedule_from_create_to_delete(dw):
    cron = ("--cron", "0 6 * * mon", "--time-zone", "asia/tokyo", "--overlap", " Skip")
    made = dw("schedule:create", "report", "Report", '"sales"', *cron)
    assert "06:00:00 JST" in made.out and "No worker has loaded Report" in made.err
    assert "already named" in dw("schedule:create", "report", "Report", *cron).refused(1)
    assert "either a cron" in dw("schedule:create", "other", "Report").refused(2)
    unquoted = ("--cron", "0", "3", "README.md", "docs")  # The shell has expanded each *.
    assert "Quote it" in dw("schedule:create", "other", "Report", *unquoted).refused(2)
    assert "unclear" in dw("schedule:create", "other", "Report", "--every", "6M").refused(2)
    assert dw("schedule:create", "poll", "Poll", "--every", "900", "--json").json["every"] == 900

    assert dw("schedule:pause", "poll").out == "Paused poll. Next tick: paused.\n"
    assert "every 15 minutes" in dw("schedule:list").out
    assert dw("schedule:resume", "poll", "--json").json["paused"] is False
    id = dw("schedule:trigger", "report").out.strip()
    assert dw("workflow:describe", id, "--json").json["args"] == ["sales"]
    shown = dw("schedule:describe", "report").out
    assert id in shown and shown.count("JST") == 5
    assert dw("schedule:delete", "poll", "--json").json == {"name": "poll", "deleted": True}
    assert [(s["name"], s["overlap"]) for s in dw("schedule:list", "--json").json] == [
        ("report", "skip")
    ]
    assert "No schedule is named" in dw("schedule:trigger", "poll").refused(1)


def test_a_start_takes_a_delay_and_attributes(dw):
    given = ["n=5", 'zip="1.10"', " vip = TRUE ", "code=007", "note=a=b"]
    dw("workflow:start", "Job", "--id", "a", "--delay", "2h", *(f"--attribute={w}" for w in given))
    found = dw("workflow:describe", "a", "--json").json
    assert found["delayed"]
    assert found["attributes"] == {"n": 5, "zip": "1.10", "vip": True, "code": "007", "note": "a=b"}
    dw("workflow:start", "Job", "--id", "b", "--at", "2131-05-01T09:00+02:00")
    assert "its start, due 2131-05-01 07:00:00 UTC" in dw("workflow:describe", "b").out
    listed = dw("workflow:list", "--attribute", "n>=5", "--attribute", "zip=1.10", "--json").json
    assert [run["id"] for run in listed] == ["a"]
    for option, cause in [
        ("--at=2131-05-01T09:00", "an offset"),
        ("--attribute=zip=1.10", "keep it as text"),
        ("--attribute=n>5", "is set with '='"),
        ("--attribute=tenant", "has no value"),
    ]:
        assert cause in dw("workflow:start", "Job", option).refused(2)


def test_a_batch_counts_and_asks_first(dw, monkeypatch):
    for id, tenant in zip("abc", ("acme", "acme", "other"), strict=True):
        dw("workflow:start", "Job", "--id", id, "--delay", "1d", "--attribute", f"tenant={tenant}")
    acme = ("--attribute", "tenant=acme")
    assert "at least one filter" in dw("batch:cancel", "--yes").refused(2)
    assert "would cancel 2 runs" in dw("batch:cancel", *acme).refused(2)
    assert dw("batch:cancel", *acme, "--dry-run", "--json").json["ids"] == ["b", "a"]
    assert dw("batch:repair", *acme, "--json").json["matched"] == 0
    other = ("--attribute", "tenant=other")
    assert dw("batch:signal", "note", '"hi"', *other, "--yes", "--json").json["done"] == 1
    assert dw("workflow:describe", "c", "--json").json["unread_messages"][0]["args"] == ["hi"]

    for answer, status, cancelled in [("\n", 1, []), (" Yes\r\n", 0, ["b", "a"])]:
        monkeypatch.setattr(sys, "stdin", Terminal(answer))
        asked = dw("batch:cancel", *acme)
        assert asked.status == status and "Cancel 2 runs? [y/N]" in asked.err
        closed = dw("workflow:list", "--status", "cancelled", "--json").json
        assert [run["id"] for run in closed] == cancelled
