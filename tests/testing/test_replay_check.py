"""The environment replays each run from its history, and fails the test on a difference."""

import base64
import contextlib
import itertools
import linecache
import re

import pytest

from driftway.extras.encryption import Encryption
from driftway.testing import WorkflowEnvironment
from driftway.workflow import (
    ApplicationError,
    NondeterminismError,
    Workflow,
    activity,
    child,
    continue_as_new,
    side_effect,
    signal,
    sleep,
    update,
    wait_condition,
)

EFFECTS = []
COUNTERS = {}


def drifting(key):
    """1 on the first run, and 2 on its replay."""
    return next(COUNTERS.setdefault(key, itertools.count(1)))  # driftway: allow


@pytest.fixture(autouse=True)
def _fresh_state():
    EFFECTS.clear()
    COUNTERS.clear()


@activity
async def note(value: int) -> int:
    EFFECTS.append(value)
    return value


class Drifts(Workflow):
    @update
    def ask(self) -> int:
        return drifting("update")

    @update
    async def refuse(self) -> None:
        await note(0)
        raise ApplicationError(f"No. {drifting('refusal')}")

    async def handle(self, how: str) -> object:
        match how:
            case "step":
                if drifting(how) == 1:
                    await note(0)
                else:
                    await sleep(5)
            case "argument":
                await note(drifting(how))
            case "timer":
                await sleep(100 * drifting(how))
            case "result":
                return drifting(how)
            case "long result":
                return [*range(1000), -drifting(how), *range(1000)]
            case "failure":
                raise ApplicationError("Declined", details={"code": drifting(how)})
            case "continue":
                continue_as_new(f"ends {drifting(how)}")
            case "child":
                await child(Drifts, "result", id="the-child")
            case "bug":
                return 1 // (2 - drifting(how))
            case "open":
                await wait_condition(lambda: False)
        return None


@contextlib.asynccontextmanager
async def differing(servers, *served, **options):
    """Yields the environment and a list, which gets the error that closing it must raise."""
    report = []
    with pytest.raises(NondeterminismError) as caught:
        async with WorkflowEnvironment(*served, servers=servers, **options) as env:
            yield env, report
    report.append(str(caught.value))


def line_in(report):
    return linecache.getline(__file__, int(re.search(r"\.py:(\d+)", report)[1])).strip()


def by_run(report):
    return {part.split()[0]: part for part in re.split(r"(?m)^Run ", report)[1:]}


async def test_another_step_or_ending_fails_with_the_run_the_line_and_both_values(shared_servers):
    async with differing(shared_servers, Drifts, note) as (env, report):
        for how in ("step", "child", "failure", "continue", "long result"):
            await env.client.start(Drifts, how, id=how.replace(" ", "-"))
        await env.sleep(0)
    runs = by_run(report[0])
    assert runs.keys() == {"step", "the-child", "failure", "continue", "long-result"}
    assert "history has note, the code asked for a timer" in runs["step"]
    assert line_in(runs["step"]) == "await sleep(5)"
    assert "first run: returned 1\n  replay:    returned 2" in runs["the-child"]
    assert line_in(runs["the-child"]) == "return drifting(how)"
    assert line_in(runs["failure"]).startswith('raise ApplicationError("Declined"')
    assert line_in(runs["continue"]).startswith("continue_as_new(")
    assert re.findall(r'Declined with details \{"code":(\d)', runs["failure"]) == ["1", "2"]
    assert re.findall(r'continued as new with \["ends (\d)', runs["continue"]) == ["1", "2"]
    assert re.findall(r"999,(-\d),0", runs["long-result"]) == ["-1", "-2"]
    assert len(runs["long-result"]) < 1500
    assert "side_effect()" in report[0]
    assert "patched()" not in report[0]


async def test_other_arguments_and_timer_lengths_fail_too(shared_servers):
    async with differing(shared_servers, Drifts, note) as (env, report):
        for how in ("argument", "timer"):
            await env.client.start(Drifts, how, id=how)
        await env.sleep(0)
    runs = by_run(report[0])
    assert "history has note(1), the code asked for note(2)" in runs["argument"]
    assert line_in(runs["argument"]) == "await note(drifting(how))"
    assert re.findall(r"(\d+) s", runs["timer"]) == ["100", "200"]
    assert EFFECTS == [1]


async def test_updates_of_open_runs_and_new_errors_are_found_through_a_codec(shared_servers):
    codec = Encryption(base64.b64encode(b"k" * 32).decode())
    async with differing(shared_servers, Drifts, note, payload_codec=codec) as (env, report):
        asked = await env.client.start(Drifts, "open", id="asked")
        assert await asked.update(Drifts.ask) == 1
        refused = await env.client.start(Drifts, "open", id="refused")
        with pytest.raises(Exception, match=r"No\. 1"):
            await refused.update(Drifts.refuse)
        assert await (await env.client.start(Drifts, "bug", id="bug")).result() == 1
    runs = by_run(report[0])
    assert "in ask():\n  first run: returned 1\n  replay:    returned 2" in runs["asked"]
    assert re.findall(r"raised ApplicationError: No\. (\d)", runs["refused"]) == ["1", "2"]
    assert line_in(runs["asked"]) == 'return drifting("update")'
    assert line_in(runs["refused"]).startswith("raise ApplicationError(")
    assert "ZeroDivisionError" in runs["bug"]
    assert line_in(runs["bug"]) == "return 1 // (2 - drifting(how))"


class First(Workflow, name="Edited"):
    go = False

    @signal
    def finish(self) -> None:
        self.go = True

    @update
    def build(self) -> str:
        return "first"

    async def handle(self, wait: bool) -> str:
        await note(side_effect(lambda: EFFECTS.append("side effect") or 7))
        await wait_condition(lambda: self.go or not wait)
        return "first"


class Second(First, name="Edited"):
    @update
    def build(self) -> str:
        return "second"

    async def handle(self, wait: bool) -> str:
        await super().handle(wait)
        return "second"


class Incompatible(First, name="Edited"):
    async def handle(self, wait: bool) -> str:
        await sleep(1)
        return "incompatible"


async def test_each_turn_is_replayed_by_the_build_that_took_it_and_nothing_runs_twice(
    shared_servers,
):
    async with WorkflowEnvironment(First, note, servers=shared_servers) as env:
        assert await (await env.client.start(First, False)).result() == "first"
        moved, blocked, ended = [await env.client.start(First, True) for _ in range(3)]
        await env.sleep(0)
        assert await moved.update(First.build) == "first"

        await env.deploy(Second, note)
        assert await moved.update(Second.build) == "second"
        await moved.signal(Second.finish)
        assert await moved.result() == "second"

        await env.deploy(Incompatible, note)
        await blocked.signal(First.finish)
        await env.sleep(0)
        assert (await blocked.describe()).status == "blocked"
        await ended.terminate()
    assert sorted(EFFECTS, key=str) == [7] * 4 + ["side effect"] * 4


async def test_a_difference_under_an_earlier_build_is_reported_at_the_end(shared_servers):
    async with differing(shared_servers, Drifts, note) as (env, report):
        await (await env.client.start(Drifts, "result", id="early")).result()
        await env.deploy(First, note)
        EFFECTS.append("the test went on")
    assert by_run(report[0]).keys() == {"early"}
    assert EFFECTS == ["the test went on"]


async def test_the_tests_own_exception_is_not_hidden(shared_servers):
    with pytest.raises(KeyError, match="mine"):
        async with WorkflowEnvironment(Drifts, note, servers=shared_servers) as env:
            await (await env.client.start(Drifts, "result")).result()
            raise KeyError("mine")


async def test_the_check_can_be_turned_off(shared_servers):
    async with WorkflowEnvironment(Drifts, servers=shared_servers, check_replay=False) as env:
        assert await (await env.client.start(Drifts, "result")).result() == 1
    assert drifting("result") == 2


NAP_SECONDS = 3600


class Nap(Workflow):
    async def handle(self) -> int:
        await sleep(NAP_SECONDS)
        return NAP_SECONDS


@pytest.fixture(scope="session")
def workflow_servers(shared_servers):
    return shared_servers


async def test_the_fixture_replays_before_monkeypatch_is_undone(workflow_env, monkeypatch):
    monkeypatch.setitem(globals(), "NAP_SECONDS", 5)
    await workflow_env.deploy(Nap)
    assert await (await workflow_env.client.start(Nap)).result() == 5
