"""Edits that change how an activity repeats: a lost wait, or a changed default in its result."""

import msgspec
import pytest
from msgspec import Raw

from driftway.definition import define
from driftway.model import events as e
from driftway.model.contracts import StoredContract
from driftway.release import check_histories
from driftway.release.lookahead.explorer import advance, new_run
from driftway.release.lookahead.inputs import Move
from driftway.replay import Deployment, Execution

SOURCE = """\
from dataclasses import dataclass
from driftway.workflow import *

@dataclass
class Status:
    done: bool = False
    note: str = ""

@activity
async def poll() -> list[Status]:
    return [Status()]

@activity
async def hurry() -> bool: ...

class Watch(Workflow):
    async def handle(self) -> str:
        for _ in {rounds}:
            [status] = await poll()
            if status.done:
                return status.note
            await sleep(60)
        {last}
"""
FOREVER = SOURCE.format(rounds="iter(int, 1)", last="")
GENERATIONS = SOURCE.format(rounds="range(1)", last="continue_as_new()")
THRICE = SOURCE.format(rounds="range(3)", last="return 'late'")
ONCE = SOURCE.format(rounds="range(1)", last="return 'late'")
SLEEP = "await sleep(60)"
NO_SLEEP = f"if not patched('p'): {SLEEP}"


def history(module, turns):
    """Take some turns in memory. No poll finds the job done."""
    definition = define(module.Watch)
    run, execution = new_run(definition), Execution(definition, Deployment())
    fingerprint = definition.fingerprint
    started = e.WorkflowStarted("w", "r", "Watch", "default", Raw(b"[]"), None, fingerprint, 2)
    run = advance(execution, run, Move("", (started,)))
    for _ in range(turns):
        result = Raw(b'[{"done":false,"note":""}]')
        results = tuple(e.ActivityCompleted(step, result) for step in execution.open_steps)
        run = advance(execution, run, Move("", results, fires_timer=not results))
    execution.discard()
    contract = StoredContract(
        kind="workflow", name="Watch", fingerprint=fingerprint, marker="",
        first_loaded_at=0, loaded_at=0, contract=definition.contract,
    )  # fmt: skip
    return msgspec.structs.replace(run, contracts=(contract,))


@pytest.mark.parametrize(
    ("source", "edit", "kinds"),
    [
        (FOREVER, NO_SLEEP, ["busy loop"]),
        (GENERATIONS, NO_SLEEP, ["busy loop"]),
        (FOREVER, "await (hurry() if patched('p') else sleep(60))", ["busy loop"]),
        (FOREVER, f"if not (patched('p') and await hurry()): {SLEEP}", []),
        (FOREVER, "await sleep(5 if patched('p') else 60)", []),
        (THRICE, NO_SLEEP, []),
        (FOREVER.replace(SLEEP, f"if False: {SLEEP}"), "pass", []),
    ],
)
def test_a_loop_fails_only_if_it_loses_its_wait_and_has_no_end(load, source, edit, kinds):
    old = load(source)
    runs = [history(old, turns) for turns in (1, 2)]
    report = check_histories(runs, load(source.replace(SLEEP, edit)))
    assert ([found.kind for found in report.findings], report.ok) == (kinds, not kinds)


@pytest.mark.parametrize(
    ("source", "edit", "kinds"),
    [
        (THRICE, ("bool = False", "bool = True"), ["mixed results"]),
        (ONCE, ("bool = False", "bool = True"), []),
        (THRICE, ('str = ""', 'str = "none"'), []),
        (THRICE.replace("Status()", "Status(False)"), ("bool = False", "bool = True"), []),
        (THRICE.replace("Status()", "Status(done=False)"), ("bool = False", "bool = True"), []),
    ],
)
def test_a_results_default_fails_only_if_it_steered_a_run_that_asks_again(
    load, source, edit, kinds
):
    report = check_histories([history(load(source), 1)], load(source.replace(*edit)))
    assert ([found.kind for found in report.findings], report.ok) == (kinds, not kinds)
    assert all("Status.done" in found.cause for found in report.findings)
