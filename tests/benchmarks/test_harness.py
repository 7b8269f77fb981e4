"""The benchmarks at tiny sizes, Driftway only. Nothing here looks at a time."""

import importlib
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import measurement
from benchmarks.measurement import MeasurementPlan, Outcome
from benchmarks.report import report
from benchmarks.results import Row
from benchmarks.wide import flows
from benchmarks.wide.__main__ import report as wide_report
from benchmarks.wide.cases import CASES
from benchmarks.wide.environment import CaseEnvironment, Timing
from benchmarks.workloads import WORKLOADS
from driftway.devserver import LocalServers
from driftway.worker import Worker

ROOT = Path(__file__).parents[2]
DUPLICATE_CASES = {"sync-1", "payloads-large"}  # These run another case's code at another size.


def test_every_workload_runs_and_is_reported(tmp_path):
    chart = tmp_path / "chart.svg"
    options = [
        "--engine=driftway",
        "--only=AB,cdefg, Idle",
        "--repeat=1",
        "--scale=0.005",
        f"--svg={chart}",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "CPU per run in the throughput workload" in done.stdout
    drawn = list(ElementTree.parse(chart).getroot().itertext())
    for workload in WORKLOADS:
        assert f"| {Row(workload).title}" in done.stdout
        assert Row(workload).title in drawn


def test_plain_tasks_are_timed_and_reported():
    command = [sys.executable, "-m", "benchmarks.tasks", "--only=Driftway", "--repeat=1"]
    done = subprocess.run([*command, "--scale=0.01"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| Driftway, ") == 4


class InProcessEnvironment(CaseEnvironment):
    @asynccontextmanager
    async def worker(self, app=flows.__name__, queues=()):
        async with Worker(importlib.import_module(app), queues=queues or None, **self.urls):
            yield


@pytest.fixture(scope="module")
def servers():
    with LocalServers() as servers:
        yield servers


@pytest.mark.anyio
@pytest.mark.parametrize("name", sorted(CASES.keys() - DUPLICATE_CASES))
async def test_every_wide_case_runs(name, servers, monkeypatch):
    monkeypatch.chdir(ROOT)
    async with InProcessEnvironment(servers) as env:
        for variable, url in env.variables.items():
            monkeypatch.setenv(variable, url)
        timings = await CASES[name].measure(env, 1 if name == "cold-start" else 3)
    assert f"| {name}" in wide_report({name: {1: timings, 10: timings}})


def test_growth_beyond_linear_is_marked():
    def marked(seconds):
        sizes = {1: {"": Timing(1, 1, "run")}, 10: {"": Timing(seconds, 10, "run")}}
        return "GROWS" in wide_report({"case": sizes})

    assert [marked(10), marked(20)] == [False, True]


def row(workload, **values):
    outcomes = {
        name: Outcome([{"value": value}]) if value else Outcome(failure="It broke")
        for name, value in values.items()
    }
    return Row(workload, outcomes=outcomes)


@pytest.mark.parametrize(
    ("measured", "states"),
    [
        (row("throughput", driftway=600, restate=200, absurd=100), ["met", "MISSED"]),
        (row("throughput", driftway=700, restate=None, absurd=100), ["not judged", "met"]),
        (row("latency", driftway=2, absurd=9, restate=3), ["MISSED"]),
        (row("latency", driftway=2, absurd=9, restate=5), ["not judged"]),
        (row("signal", driftway=2, absurd=4, dbos=5, temporal=9, restate=None), ["not judged"]),
        (row("replay", driftway=None, temporal=1), ["not judged"]),
    ],
)
def test_a_target_is_met_only_against_every_peer_that_it_names(measured, states):
    assert [verdict.state for verdict in measured.verdicts()] == states


def test_an_engine_whose_process_dies_is_reported_beside_the_others():
    measured = row("latency", driftway=2.5)
    measured.outcomes["absurd"] = measurement.run(
        MeasurementPlan("absurd", ["latency"], 1, 1), ("false",)
    )["latency"]
    text = report([measured], None)
    assert "FAILED Absurd on Latency" in text
    assert "| 2.5 " in text
