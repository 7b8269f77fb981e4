"""Replay equals first execution, for generated workflows, in any process and on any Python."""

import functools
import hashlib
from collections import Counter

import pytest

from driftway.model import events as ev
from tests.definition.pythons import ROOT, run_on, versions
from tests.replay import generated
from tests.replay.driver import decoded

SEEDS = 200

# The order of work is a stored format. If this changes while generated.py has not, histories that
# exist will not replay: put the new order behind a higher SCHEDULING.
PINNED = "13664966e0863a07"


@functools.cache
def live(seed):
    return generated.play(seed, cache=True)


def test_cold_replay_at_every_turn_equals_the_live_run():
    for seed in range(SEEDS // 2):
        cold = generated.play(seed, cache=False)
        assert generated.story(*cold) == generated.story(*live(seed)), f"seed {seed}"


def test_generated_runs_reach_every_construct_and_every_ending():
    runs = [live(seed) for seed in range(SEEDS)]
    endings = Counter(type(run.closing) for run, _ in runs)
    assert endings.keys() == {ev.WorkflowCompleted, ev.WorkflowFailed, ev.WorkflowCancelled}
    assert min(endings.values()) >= 10
    reached = {line.split()[-1] for _, seen in runs if seen for line in seen[-1][2]}
    assert reached >= {*generated.LEAVES, *generated.AROUND_ONE, *generated.AROUND_MANY}


def test_no_run_closes_before_its_sagas_have_undone_everything():
    undone = 0
    for seed in range(SEEDS):
        run, seen = live(seed)
        trace = seen[-1][2] if seen else []
        finished = {outcome.step for outcome in run.of(ev.ActivityCompleted | ev.ActivityFailed)}
        undos = [decoded(e.args)[0] for e in run.of(ev.ActivityScheduled) if e.step in finished]
        for name in (line.split()[0] for line in trace if line.endswith(" saga")):
            if f"{name} ended" not in trace and name.startswith("p"):
                assert undos.index(f"{name}.1") < undos.index(f"{name}.0"), f"seed {seed}"
                undone += 1
    assert undone >= 10


def test_order_of_work_is_pinned():
    digests = "".join(generated.digest(*live(seed)) for seed in range(SEEDS))
    assert hashlib.sha256(digests.encode()).hexdigest()[:16] == PINNED


@pytest.mark.parametrize("version", versions())
def test_fresh_process_on_any_python_writes_and_replays_the_same_histories(version):
    env = {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": version.replace(".", "")}
    printed = run_on(version, ["-m", "tests.replay.generated", SEEDS], env)
    assert printed.split() == [generated.digest(*live(seed)) for seed in range(SEEDS)]
