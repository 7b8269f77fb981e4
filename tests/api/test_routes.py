"""The API as `dw console` serves it, with a real worker."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlsplit

import pytest

from driftway.api.limits import SMALL_BODY_BYTES
from tests.api.support import SERVICE_TOKEN, TOKEN, bearer, body_of, http_client, problem
from tests.space import until

ROPE = {"name": "rope", "count": 2}


def key(text):
    return {"idempotency-key": text}


def cart(api, id, **options):
    started = api.post("/runs", json={"type": "Cart", "args": ["ada"], "id": id, **options})
    assert body_of(started, 201) == {"id": id}
    return started.headers["location"].removeprefix("/api/v1")


def result(api, run):
    return body_of(api.get(f"{run}/result"))["result"]


def names(api, run):
    return body_of(api.post(f"{run}/queries/names"))["result"]


@pytest.mark.parametrize("id", ["acme/orders/7", "x/result", "50%2F é+?#", "..", "a/api/v1/b"])
def test_a_run_is_started_signalled_and_read_whatever_its_id(api, id):
    run = cart(api, id)
    assert run.removesuffix("%20") == f"/runs/{quote(id, safe='')}"
    assert body_of(api.post(f"{run}/signals/add", json={"args": [ROPE]}), 202) == {"id": id}
    assert names(api, run) == ["rope"]
    [task] = body_of(api.get(f"{run}/stack"))["tasks"]
    assert "wait_condition" in task["frames"][0]["source"]
    assert body_of(api.get(f"{run}/result?timeout=0.01"), 202)["status"] == "running"
    api.post(f"{run}/signals/pay")
    assert result(api, run) == {"ada": 2}
    assert body_of(api.get(f"{run}/result?timeout=0"))["result"] == {"ada": 2}
    assert body_of(api.get(run))["args"] == ["ada"]
    again = api.post("/runs", json={"type": "Cart", "args": ["bo"], "id": id})
    assert problem(again, 409, "already-started")["run_status"] == "completed"
    problem(api.post(f"{run}/signals/pay"), 409, "run-closed")


def test_a_start_with_an_idempotency_key_takes_effect_once(api):
    def start(text, **options):
        return api.post("/runs", json={"type": "Echo", **options}, headers=key(text))

    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(start, ["once", '"once"'] * 2))
    assert [body_of(answer, 201) for answer in answers] == [{"id": "once"}] * 4
    problem(start("another", id="once"), 409, "already-started")
    problem(start("once", type="Buggy"), 422, "idempotency-key-reused")
    for n, text in ((1, "second"), (1, "second"), (2, "third"), (1, "second")):
        result(api, "/runs/once")
        body_of(start(text, id="once", reuse="always", args=[n]), 201)
    assert result(api, "/runs/once") == 2
    assert len(body_of(api.get("/runs?id=once"))["runs"]) == 3


def test_each_start_of_a_batch_succeeds_or_fails_by_itself_and_once(api):
    cart(api, "held")
    runs = [{"type": "Cart"}, {"type": "Echo", "id": "held"}, {"type": "Echo", "args": [5]}]
    for _ in range(2):
        answer = api.post("/batch/runs", json={"runs": runs}, headers=key("batch"))
        unfit, taken, started = body_of(answer)["results"]
        assert (unfit["status"], taken["status"], started) == (422, 409, {"id": "batch-2"})
    assert result(api, "/runs/batch-2") == 5


def test_a_message_with_an_idempotency_key_is_delivered_once(api):
    both = {"type": "Cart", "args": ["ada"], "signal": "add", "signal_args": [ROPE]}
    for _ in range(2):
        body_of(api.post("/runs/twice/signal-with-start", json=both, headers=key("a")), 202)
        body_of(api.post("/runs/twice/signals/add", json={"args": [ROPE]}, headers=key("b")), 202)
        put = api.post("/runs/twice/updates/put", json={"args": [ROPE]}, headers=key("c"))
        assert body_of(put) == {"status": "completed", "result": 3}
    assert names(api, "/runs/twice") == ["rope"] * 3
    problem(api.post("/runs/twice/signals/pay", headers=key("b")), 422, "idempotency-key-reused")


def test_arguments_that_no_build_accepts_are_refused_and_nothing_is_stored(api):
    wrong = {"type": " Cart ", "args": [7]}
    for path, more in {
        "/runs": {"id": "unfit"},
        "/runs/unfit/signal-with-start": {"signal": "pay"},
        "/schedules": {"name": "unfit", "every": 60},
    }.items():
        refused = problem(api.post(path, json=wrong | more), 422, "invalid-payload")
        assert "the argument owner is not str" in refused["detail"]
    problem(api.get("/runs/unfit/result?timeout=0"), 404, "run-not-found")
    problem(api.get("/schedules/unfit"), 404, "schedule-not-found")
    run = cart(api, "fit")
    assert "'pay'?" in problem(api.post(f"{run}/signals/pey"), 422, "signal-refused")["detail"]
    problem(api.post(f"{run}/updates/put", json={"args": [{}]}), 422, "update-refused")
    problem(api.post(f"{run}/queries/nothing"), 400, "invalid-request")


def test_an_activity_is_started_as_a_plain_task(api):
    def start(*args, type="scale", **kwargs):
        return api.post("/runs", json={"type": type, "id": "task", "args": args, "kwargs": kwargs})

    for told, refused in {
        "by is missing": start(2),
        "by is not int": start(2, by="3"),
        "no parameter 'bye'": start(2, bye=3),
        "number is given twice": start(2, number=2, by=3),
        "by position": start(type="Cart", owner="ada"),
    }.items():
        assert told in problem(refused, 422, "invalid-payload")["detail"]
    body_of(start(number=2, by=3), 201)
    assert result(api, "/runs/task") == 6


def test_a_type_that_no_worker_has_loaded_waits_for_one(api):
    body_of(api.post("/runs", json={"type": "Later", "id": "later", "args": [1]}), 201)
    [reason] = body_of(api.get("/runs/later/result?timeout=0"), 202)["waiting_for"]
    assert "worker" in reason
    pending = body_of(api.post("/runs/later/updates/put?timeout=0.05"), 202)
    assert pending["accepted"] is False


def test_an_update_is_accepted_and_its_result_fetched_later(api):
    run = cart(api, "updated")
    pending = body_of(api.post(f"{run}/updates/receipt?until=accepted"), 202)
    assert pending["accepted"] is True
    update = f"{run}/updates/{pending['update_id']}"
    body_of(api.get(f"{update}/result?timeout=0.01"), 202)
    api.post(f"{run}/signals/add", json={"args": [ROPE]})
    assert result(api, update) == "rope"
    problem(api.get(f"{run}/updates/unsent/result"), 404, "update-not-found")
    failed = api.post(f"{run}/updates/put", json={"args": [ROPE | {"count": -1}]})
    assert problem(failed, 409, "update-failed")["failure"]["details"] == {"count": -1}


def test_a_run_with_no_result_says_why(api):
    for action, answer, status in (("cancel", 202, "cancelled"), ("terminate", 204, "terminated")):
        run = cart(api, action)
        body_of(api.post(f"{run}/{action}", json={"reason": "Changed my mind"}), answer)
        failed = problem(api.get(f"{run}/result"), 409, "run-failed")
        assert (failed["run_status"], "Changed my mind" in failed["detail"]) == (status, True)
    api.post("/runs", json={"type": "Buggy", "id": "buggy"})
    assert (
        problem(api.get("/runs/buggy/result"), 409, "run-blocked")["block"]["error"] == "KeyError"
    )


def test_runs_are_listed_by_filter_and_in_pages(api):
    for n in range(4):
        cart(api, f"listed-{n}", attributes={"n": n, "tenant": "acme"}, delay=3600)
    filters = {"attribute": ["n>=1", "tenant=acme"], "limit": 2}
    first = body_of(api.get("/runs", params=filters))
    last = body_of(api.get("/runs", params=filters | {"before": first["next"]}))
    runs = first["runs"] + last["runs"]
    assert [run["id"] for run in runs] == ["listed-3", "listed-2", "listed-1"]
    assert (last["next"], runs[0]["delayed"]) == (None, True)


async def test_an_activity_is_completed_or_failed_by_its_token(api, tmp_path):
    async def token_of(id):
        file = tmp_path / id
        api.post("/runs", json={"type": "Signature", "id": id, "args": [str(file)]})
        return {"token": await until(lambda: file.exists() and file.read_text())}

    signed, declined = await token_of("signed"), await token_of("declined")
    body_of(api.post("/activities/heartbeat", json=signed | {"progress": 1}), 204)
    problem(api.post("/activities/complete", json=signed), 422, "invalid-payload")
    for _ in range(2):
        done = api.post("/activities/complete", json=signed | {"result": True}, headers=key("k"))
        body_of(done, 204)
    assert result(api, "/runs/signed") is True
    problem(api.post("/activities/heartbeat", json=signed), 409, "activity-closed")
    error = {"type": "Declined", "message": "No", "details": [51]}
    body_of(api.post("/activities/fail", json=declined | error), 204)
    assert result(api, "/runs/declined") == ["Declined", "No", [51]]


def test_a_schedule_is_created_operated_and_deleted(api):
    new = {"name": "eu/report", "type": "Echo", "args": ["sales"], "cron": "0 6 1 1 *"}
    path = "/schedules/eu%2Freport"
    for _ in range(2):
        created = api.post("/schedules", json=new, headers=key("k"))
        assert (created.status_code, created.headers["location"]) == (201, f"/api/v1{path}")
    problem(api.post("/schedules", json=new, headers=key("other")), 409, "schedule-exists")
    assert body_of(api.post(f"{path}/pause"))["paused"] is True
    for text in "aaba":
        triggered = api.post(f"{path}/trigger", headers=key(text))
        assert result(api, triggered.headers["location"].removeprefix("/api/v1")) == "sales"
    assert body_of(api.post(f"{path}/resume"))["runs_started"] == 2
    assert body_of(api.get(path))["args"] == ["sales"]
    api.post("/schedules", json=new | {"name": "us"})
    assert body_of(api.get("/schedules?limit=1"))["next"] == "eu/report"
    body_of(api.delete(path), 204)
    assert [each["name"] for each in body_of(api.get("/schedules"))["schedules"]] == ["us"]


@pytest.mark.parametrize(
    ("body", "told"),
    [
        (b"", "missing required field `type`"),
        (b'{"type": "Echo",}', "line 1, column"),
        (b'{"type": "Echo", "Id": "x"}', "unknown field `Id`"),
        (b'{"type": "Echo", "args": {"a": 1}}', "Expected `array`"),
        (b'{"type": "Echo", "id": "a", "id": "b"}', "'id' twice"),
        (b'{"type": "Echo", "args": [1e999]}', "not a number that can be stored"),
        (b'{"type": "Echo", "args": ["\\ud800"]}', "not valid Unicode"),
        (b'{"type": "\xff"}', "not UTF-8"),
        (b'{"type": "a\\u0000"}', "Remove it"),
        (b'{"type": "Echo", "at": "2031-01-01T00:00:00"}', "timezone"),
        pytest.param(b'{"type": "Echo", "args": ' + b"[" * 100_000, "nested too", id="deep"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(api, body, told):
    assert told in problem(api.post("/runs", content=body), 400, "invalid-request")["detail"]


def test_other_bad_requests_are_refused(api):
    for path in ("?limit=0", "?stauts=failed", "?type=a&type=b", "?id=%ff", "/%ff", "/%00"):
        problem(api.get(f"/runs{path}"), 400, "invalid-request")
    problem(api.get("/runs/x/result?timeout=61"), 400, "invalid-request")
    problem(api.post("/runs?id=x", json={"type": "Echo"}), 400, "invalid-request")
    assert "%2F" in problem(api.get("/runs/acme/7"), 404, "no-such-path")["detail"]
    problem(wrong := api.put("/runs"), 405, "method-not-allowed")
    assert wrong.headers["allow"] == "POST, GET"


def test_a_body_as_an_editor_saves_it_is_read_exactly(api):
    body = '\ufeff{\r\n"type": "Echo", "id": "saved", "args": [[18446744073709551617, "é"]]}\r\n'
    body_of(api.post("/runs", content=body.encode()), 201)
    assert result(api, "/runs/saved") == [2**64 + 1, "é"]


def test_the_limit_on_a_body(api, monkeypatch):
    limit = SMALL_BODY_BYTES + 1_000_000
    monkeypatch.setattr("driftway.api.inputs.BODY_BYTES", limit)

    def start(size):
        return api.post("/runs", json={"type": "Unserved", "args": ["x" * (size - len('[""]'))]})

    body_of(start(limit - 100), 201)
    problem(start(limit), 413, "body-too-large")
    problem(api.post("/runs", content=iter([b" " * limit, b"{}"])), 413, "body-too-large")


def test_headers_that_never_end_are_cut_off(url):
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
        connection.sendall(b"GET /api/v1/runs HTTP/1.1\r\nx: ")
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                connection.sendall(b"x" * 100_000)


def test_only_a_bearer_token_is_accepted_and_never_the_consoles_cookie(url):
    with http_client(url, headers={"origin": url}) as browser:
        browser.post("/sign-in", data={"token": TOKEN})
        assert browser.get("/workers").status_code == 200
        for headers in ({}, bearer(f"{TOKEN}x"), {"authorization": TOKEN}):
            refused = browser.post("/api/v1/runs", json={"type": "Echo"}, headers=headers)
            assert TOKEN not in problem(refused, 401, "unauthorized")["detail"]
            assert refused.headers["www-authenticate"] == "Bearer"
            problem(browser.get("/api/v1/runs", headers=headers), 401, "unauthorized")


def test_the_service_token_can_only_start_message_and_read(url):
    # Other services reach the console by a name that no browser uses.
    headers = bearer(SERVICE_TOKEN) | {"host": "console.internal"}
    with http_client(f"{url}/api/v1", headers=headers) as service:
        run = cart(service, "narrow")
        body_of(service.post(f"{run}/signals/add", json={"args": [ROPE]}), 202)
        assert names(service, run) == ["rope"]
        refused = {
            operation["operationId"]
            for path, methods in body_of(service.get("/openapi.json"))["paths"].items()
            for method, operation in methods.items()
            if service.request(method, url + path).status_code == 403
        }
        on_runs = ("cancel", "terminate", "pause", "resume", "retry", "reset", "repair")
        on_parts = [f"{verb}Step" for verb in ("retry", "complete", "fail")]
        on_parts += [f"{verb}Message" for verb in ("setAside", "restore", "discard")]
        assert refused == {
            *(f"{verb}Run" for verb in on_runs),
            *on_parts,
            *(f"batch{name[0].upper()}{name[1:]}" for name in (*on_runs, *on_parts, "signal")),
            *(f"{verb}Schedule" for verb in ("create", "delete", "pause", "resume", "trigger")),
        }
    with http_client(url, headers=bearer(SERVICE_TOKEN)) as service:
        assert service.get("/runs").status_code == 401


def events_in(response):
    """Yield the fields of each server-sent event."""
    assert response.headers["content-type"] == "text/event-stream"
    fields = {}
    for line in response.iter_lines():
        if line and not line.startswith(":"):
            name, _, fields[name] = line.partition(": ")
        elif fields:
            yield fields
            fields = {}


def test_a_stream_is_sent_as_events_and_resumes_from_the_last_event_id(api):
    def say(text):
        body_of(api.post("/runs/radio/signals/say", json={"args": [text]}), 202)

    def texts(query="", **headers):
        found = events_in(api.get(f"/runs/radio/stream{query}", headers=headers))
        return [e.get("event") or json.loads(e["data"])["value"]["text"] for e in found]

    body_of(api.post("/runs", json={"type": "Radio", "id": "radio"}), 201)
    assert texts("?timeout=0.01") == []
    assert api.head("/runs/radio/stream").status_code == 200
    with api.stream("GET", "/runs/radio/stream") as live:
        say(forged := "one\n\nevent: end")
        first = next(events_in(live))
    item = json.loads(first["data"])
    assert (item["value"], item["source"]) == ({"text": forged}, "workflow")
    assert texts("?follow=false") == [forged, "end"]
    say("off")
    assert texts(f"?after={item['cursor']}") == ["off", "end"]
    assert texts("?after=1", **{"Last-Event-ID": first["id"]}) == ["off", "end"]
    problem(api.get("/runs/radio/stream?after=x"), 400, "invalid-request")
    problem(api.get("/runs/nobody/stream"), 404, "run-not-found")


def test_a_start_carries_its_priority_and_its_limit_key(api):
    described = body_of(api.get(cart(api, "urgent-cart", priority=70, limit_key="acme")))
    assert (described["priority"], described["limit_key"]) == (70, "acme")
