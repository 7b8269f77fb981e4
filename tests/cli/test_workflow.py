import json
import re

import pytest

from tests.cli.support import CONTROLS, HOSTILE


def test_a_run_is_started_signalled_queried_updated_and_read(dw):
    assert dw("workflow:start", "Counter", "--id", "count").out == "count\n"
    assert dw("workflow:signal", "count", "add", "-5").out == "Sent add to count.\n"
    assert dw("workflow:query", "count", "plus", "-1", "--json").json == -6
    assert dw("workflow:update", "count", "scale", "-2").out == "10\n"
    sent = dw("workflow:update", "count", "scale", "1", "--accepted").out
    assert dw("workflow:result", "count", "--update", sent).out == "10\n"
    assert "Zero would lose" in dw("workflow:update", "count", "scale", "0").refused(1)
    assert "It has: plus" in dw("workflow:query", "count", "minus").refused(2)
    assert "still open" in dw("workflow:result", "count", "--timeout", "0.05").refused(1)
    assert "already" in dw("workflow:start", "Counter", "--id", "count").refused(1)
    assert re.search(r"Waiting for +a message", dw("workflow:describe", "count").out)

    dw("workflow:signal", "count", "finish")
    assert dw("workflow:result", "count", "--json").json == 10
    assert "has closed" in dw("workflow:signal", "count", "finish").refused(1)

    described = dw("workflow:describe", "count", "--json").json
    assert (described["id"], described["status"]) == ("count", "completed")
    assert described["compatibility"] is None
    assert described["workflow_definition_matches_current"] is True
    types = [event["type"] for event in dw("workflow:history", "count", "--json").json]
    assert types[:2] == ["WorkflowStarted", "SignalReceived"] and types[-1] == "WorkflowCompleted"
    _, *rows = dw("workflow:history", "count").out.splitlines()
    assert [row.split()[3] for row in rows] == types
    assert rows[1].endswith("add(-5)")


def test_an_id_is_joined_or_run_again_only_on_request(dw):
    start = "workflow:start", "Counter", "--id", "again"
    assert dw(*start).out == dw(*start, "--if-open", "Join").out == "again\n"
    dw("workflow:terminate", "again")
    assert "has already run (Counter, terminated)" in dw(*start).refused(1)
    assert "never, if_failed, always" in dw(*start, "--reuse", "yes").refused(2)
    assert dw(*start, "--reuse", "if-failed").out == "again\n"
    assert len(dw("workflow:list", "--id", "again", "--json").json) == 2


def test_a_message_id_makes_a_second_send_harmless(dw):
    id = dw("workflow:start", "Counter", "--json").json["id"]
    for _ in range(2):
        assert dw("workflow:signal", id, "add", "3", "--message-id", "once").status == 0
    assert dw("workflow:query", id, "plus", "0").json == 3


@pytest.mark.parametrize(
    ("command", "status"), [("cancel", "cancelled"), ("terminate", "terminated")]
)
def test_a_stopped_run_has_no_result_and_keeps_the_reason(dw, command, status):
    id = dw("workflow:start", "Counter").out.strip()
    assert dw(f"workflow:{command}", id, "--reason", "Out of stock", "--json").json["id"] == id
    line = dw("workflow:result", id).refused(1)
    assert status in line and "Out of stock" in line


def test_a_blocked_run_shows_its_place_and_can_be_repaired(dw):
    line = dw("workflow:start", "Buggy", "--id", "bug", "--wait").refused(1)
    assert "ZeroDivisionError at shop.py:" in line
    assert re.search(r"  \| +return 1 / 0", dw("workflow:describe", "bug").out)
    assert [run["id"] for run in dw("workflow:list", "--status", "Blocked", "--json").json] == [
        "bug"
    ]
    assert dw("workflow:repair", "bug", "--json").json == {"id": "bug", "retried": True}

    id = dw("workflow:start", "Counter").out.strip()
    assert dw("workflow:repair", id, "--json").json == {"id": id, "retried": False}


def test_runs_are_found_by_branch(dw):
    assert dw("workflow:start", "Patched", "--id", "wrapped", "--wait", "--json").json is True
    dw("workflow:start", "Patched", "--id", "unwrapped", "--queue", "unserved")

    def on(version):
        by = ["--type", "Patched", "--change", "gift-wrap", "--version", version]
        return [run["id"] for run in dw("workflow:list", *by, "--json").json]

    assert (on("1"), on("-1"), on("2")) == (["wrapped"], ["unwrapped"], [])


def test_a_list_that_is_cut_short_says_how_to_go_on(dw):
    for n in range(3):
        dw("workflow:start", "Paged", "--id", f"page-{n}")
    first = dw("workflow:list", "--type", "Paged", "--limit", "2")
    assert [row.split()[0] for row in first.out.splitlines()] == ["ID", "page-2", "page-1"]
    rest = dw("workflow:list", "--type", "Paged", *first.err.split()[-2:], "--json")
    assert ([run["id"] for run in rest.json], rest.err) == (["page-0"], "")


def test_starting_a_type_that_no_worker_knows_says_so(dw):
    started = dw("workflow:start", "Ecko", "--id", "typo")
    assert (started.status, started.out) == (0, "typo\n")
    assert "waiting for a compatible worker: type Ecko" in started.err


def test_a_wait_that_times_out_leaves_the_run_open(dw):
    dw("workflow:start", "Counter", "--id", "slow", "--wait", "--timeout", "0.05").refused(1)
    assert dw("workflow:describe", "slow", "--json").json["status"] == "running"
    assert "--run-timeout" in dw("workflow:start", "Counter", "--timeout", "5").refused(2)


def test_arguments_that_no_build_accepts_start_nothing(dw):
    for command in ("workflow:start", "--id", "unfit"), ("schedule:create", "--every=1d", "unfit"):
        assert "No known build of Price" in dw(*command, "Price", "[]").refused(2)
    dw("workflow:describe", "unfit").refused(1)
    dw("schedule:describe", "unfit").refused(1)


def test_numbers_reach_the_workflow_and_its_history_as_written(dw):
    amount = "-0.100000000000000000000000010"
    assert dw("workflow:start", "Price", amount, "--id", "price", "--wait").json == amount
    assert f'"args":[{amount}]' in dw("workflow:history", "price", "--json").out
    assert dw("workflow:start", "Echo", str(10**30 + 1), "--wait").json == 10**30 + 1


def test_history_as_json_has_plain_payloads_and_an_export_keeps_their_notes(dw):
    ada = {"name": "Ada", "phone": None}
    assert dw("workflow:start", "LooksUp", '"Ada"', "--id", "ada", "--wait").json == ada
    _, scheduled, completed, closed = dw("workflow:history", "ada", "--json").json
    assert scheduled["args"] == [ada]
    assert scheduled["keywords"] == {"fallback": {"name": "nobody", "phone": None}}
    assert completed["result"] == closed["result"] == ada
    assert '"$driftway"' in dw("workflow:export", "ada").out


@pytest.mark.parametrize(
    "command",
    ["describe", "history", "result", "cancel", "terminate", "repair", "signal", "query", "update"],
)
def test_an_unknown_id_is_one_line(dw, command):
    name = ["add"] if command in ("signal", "query", "update") else []
    assert "No run has the id 'nobody'" in dw(f"workflow:{command}", "nobody", *name).refused(1)


def test_users_text_stays_text(dw):
    id, text = "[red]id[/]", json.dumps(HOSTILE, ensure_ascii=False)
    failed = dw("workflow:start", "Fails", text, "--id", id, "--wait")
    echoed = dw("workflow:start", "Echo", text, "--wait")
    as_json = dw("workflow:describe", id, "--json")
    shown = [failed.refused(1), echoed.out, as_json.out]
    shown += [dw(f"workflow:{command}", id).out for command in ("describe", "history")]
    shown.append(dw("workflow:list", "--id", id).out)

    for output in shown:
        assert "red]" in output
        assert not set(output) & set(CONTROLS)
        assert not re.search("^12:00:00", output, re.MULTILINE)
    assert echoed.json == as_json.json["failure"]["message"] == HOSTILE
