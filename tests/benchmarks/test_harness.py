"""The benchmarks at tiny sizes, Driftway only. Nothing here looks at a time."""

import importlib
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import trial
from benchmarks.report import report
from benchmarks.results import Row
from benchmarks.trial import Outcome, Trial
from benchmarks.wide import flows
from benchmarks.wide.__main__ import report as wide_report
from benchmarks.wide.cases import CASES
from benchmarks.wide.stage import Stage, Timing
from benchmarks.workloads import WORKLOADS
from driftway.devserver import LocalServers
from driftway.worker import Worker

ROOT = Path(__file__).parents[2]
TWINS = {"sync-1", "payloads-large"}  # The code of another case, at another size.


def test_every_workload_runs_and_is_reported(tmp_path):
    chart = tmp_path / "chart.svg"
    options = ["--engine=driftway", "--repeat=1", "--scale=0.005", f"--svg={chart}"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "CPU per run of A" in done.stdout
    drawn = list(ElementTree.parse(chart).getroot().itertext())
    for letter in WORKLOADS:
        assert f"| {Row(letter).title}" in done.stdout
        assert Row(letter).title in drawn


class QuickStage(Stage):
    @asynccontextmanager
    async def worker(self, app=flows.__name__, queues=()):
        async with Worker(importlib.import_module(app), queues=queues or None, **self.urls):
            yield


@pytest.fixture(scope="module")
def servers():
    with LocalServers() as servers:
        yield servers


@pytest.mark.anyio
@pytest.mark.parametrize("name", sorted(CASES.keys() - TWINS))
async def test_every_wide_case_runs(name, servers, monkeypatch):
    monkeypatch.chdir(ROOT)
    async with QuickStage(servers) as stage:
        for variable, url in stage.variables.items():
            monkeypatch.setenv(variable, url)
        timings = await CASES[name].measure(stage, 1 if name == "cold-start" else 3)
    assert f"| {name}" in wide_report({name: {1: timings, 10: timings}})


def test_growth_beyond_linear_is_marked():
    def marked(seconds):
        sizes = {1: {"": Timing(1, 1, "run")}, 10: {"": Timing(seconds, 10, "run")}}
        return "GROWS" in wide_report({"case": sizes})

    assert [marked(10), marked(20)] == [False, True]


def row(letter, **values):
    outcomes = {
        name: Outcome([{"value": value}]) if value else Outcome(failure="It broke")
        for name, value in values.items()
    }
    return Row(letter, outcomes=outcomes)


@pytest.mark.parametrize(
    ("measured", "states"),
    [
        (row("A", driftway=600, restate=200, absurd=100), ["met", "MISSED"]),
        (row("A", driftway=700, restate=None, absurd=100), ["not judged", "met"]),
        (row("B", driftway=2, absurd=9, restate=3), ["MISSED"]),
        (row("B", driftway=2, absurd=9, restate=5), ["not judged"]),
        (row("E", driftway=2, absurd=4, dbos=5, temporal=9, restate=None), ["not judged"]),
        (row("F", driftway=None, temporal=1), ["not judged"]),
    ],
)
def test_a_target_is_met_only_against_every_peer_that_it_names(measured, states):
    assert [verdict.state for verdict in measured.verdicts()] == states


def test_an_engine_whose_process_dies_is_reported_beside_the_others():
    measured = row("B", driftway=2.5)
    measured.outcomes["absurd"] = trial.run(Trial("absurd", ["B"], 1, 1), ("false",))["B"]
    text = report([measured], None)
    assert "FAILED Absurd on B." in text
    assert "| 2.5 " in text
