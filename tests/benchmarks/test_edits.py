"""The measurement of `dw check`, on a few edits whose harm is beyond doubt."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.edits.drawing import KINDS, Edit, draw_edits, original
from benchmarks.edits.pool import measure
from benchmarks.edits.scenarios import APPLICATIONS
from benchmarks.edits.scores import Score
from driftway.devserver import servers_for_tests

NAMES = [application.name for application in APPLICATIONS]
CHANGES = {
    "reworded": ("We have your order", "Thank you"),
    "new step in the past": ("await reserve_stock(", "await email('Hi'); await reserve_stock("),
    "new last step": ("return parcel", "await email('Bye'); return parcel"),
    "lost discount": ("discount", "percent"),
    "refund of another sum": ("SHIPPING_CENTS = 500", "SHIPPING_CENTS = 900"),
    "swapped in a waiting call": ("cents: int, currency: str)", "currency: int, cents: str)"),
}


@pytest.fixture(scope="module")
def verdicts():
    renames = {"lost discount": {"discount": "percent"}}
    edits = [
        Edit(name, "checkout", original("checkout").replace(*change), renames.get(name, {}))
        for name, change in CHANGES.items()
    ]
    with servers_for_tests() as servers:
        return {verdict.edit.kind: verdict for verdict in measure(servers, edits, jobs=1)[0]}


def test_harm_comes_from_what_the_runs_did(verdicts):
    assert verdicts["reworded"].harm is None
    assert verdicts["new last step"].harm is None
    assert "blocked by NondeterminismError" in verdicts["new step in the past"].harm
    assert "4500" in verdicts["lost discount"].harm
    assert "refunds_match_charges" in verdicts["refund of another sum"].harm
    assert "a waiting call of charge" in verdicts["swapped in a waiting call"].harm


def test_a_judge_that_is_wrong_misses_the_goal(verdicts):
    tried = list(verdicts.values())
    assert Score.of(tried, "replay") == Score(harmful=4, passed=3, harmless=2, failed=0)
    assert not Score.of(tried, "replay").meets_goal
    assert not Score.of([replace(v, check=None) for v in tried], "check").meets_goal
    assert not Score.of([replace(v, check="Failed") for v in tried], "check").meets_goal
    assert Score.of([replace(v, check=v.harm) for v in tried], "check").meets_goal


def test_a_seed_draws_the_same_distinct_edits_of_every_kind():
    edits = draw_edits(1, len(KINDS), list(KINDS), NAMES)
    assert [edit.kind for edit in edits] == list(KINDS)
    assert len({edit.source for edit in edits}) == len(edits)
    assert draw_edits(1, 5, list(KINDS), NAMES) == edits[:5] != draw_edits(2, 5, list(KINDS), NAMES)


def test_the_command_prints_both_judges():
    options = ["--apps=contract", "--kinds=rename_a_variable", "--edits=1", "--jobs=1"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.edits", *options],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for judge in ("dw check", "Plain replay"):
        assert f"{judge} passed 0 of 0 (0.0%) harmful edits, and failed 0 of 1" in done.stdout
