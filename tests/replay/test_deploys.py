"""Whatever is deployed, in whatever order, no answer that history has acted on ever changes."""

from collections import Counter
from random import Random

from driftway.replay import Blocked
from tests.replay.driver import Run
from tests.replay.support import load_module

SITES = 4
# One family for each id, as an id keeps its kind. None is code from before the change.
PATCH = [None, "patched({})", "patched({}, in_flight=True)"]
RANGE = [
    None,
    *(f"get_version({{}}, {low}, {high})" for low, high in [(-1, 1), (-1, 2), (-1, 3), (1, 3)]),
    "get_version({}, -1, 2, in_flight=True)",
]

HEADER = """
from driftway.workflow import Workflow, get_version, patched, query
from tests.replay.support import work

class Base(Workflow):
    def __init__(self):
        self.answers = []

    @query
    def seen(self):
        return self.answers
"""


def source_of(random, number):
    """Every branch schedules the same step, so that a flipped answer would not block: it shows."""
    lines = [f"class Build{number}(Base, name='W'):", "    async def handle(self):"]
    for site in range(SITES):
        call = random.choice(RANGE if site % 2 else PATCH)
        answer = "-1" if call is None else f"int({call.format(repr(f'c{site}'))}) or -1"
        lines += [f"        self.answers.append({answer})", "        await work(self.answers[-1])"]
    return "\n".join([*lines, ""])


def test_no_committed_answer_ever_flips(tmp_path):
    random = Random(2)
    module = load_module(tmp_path, HEADER + "".join(source_of(random, n) for n in range(40)))
    builds = [getattr(module, f"Build{n}") for n in range(40)]
    markers = [None, None, "a", "b"]
    outcomes = Counter()
    for _ in range(250):
        fleet = [(random.choice(builds), random.choice(markers)) for _ in range(4)]
        run = Run(fleet[0][0], worker=fleet[0][1])
        run.start(marker=fleet[0][1], **({"fingerprint": None} if random.random() < 0.1 else {}))
        last = fleet[0]
        for _ in range(12):
            worker, rows = random.choice(fleet), list(run.rows)
            committed = [int(label.split()[1]) for label in run.called]
            try:
                assert run.deploy(*worker).query("seen") == committed
                if run.open:
                    run.complete("work")
                    last = worker
                outcomes["moved"] += 1
            except Blocked as blocked:
                outcomes[blocked.block.error] += 1
                assert run.rows == rows
                assert run.deploy(*last).query("seen") == committed, "a rollback must mend it"
        outcomes.update(run.called)
        run.evict()
    assert min(outcomes.values()) > 20
    assert outcomes.keys() == {
        *("moved", "NondeterminismError", "VersionNotSupportedError"),
        *(f"work {version}" for version in (-1, 1, 2, 3)),
    }
