"""Over random deploys and runs: the advice of `dw patches` and a passing check are both safe."""

import functools
from collections import Counter
from random import Random

from driftway.definition import App, define
from driftway.model import events as e
from driftway.model.exports import FORMAT, Export
from driftway.release.checking import ReportBuilder
from driftway.release.contracts.checker import ContractChecker
from driftway.release.lineage import Lineage
from driftway.release.patch_usage import PatchCounter
from driftway.release.run_checker import RunChecker
from driftway.replay import Blocked
from driftway.store.reads.builds import BuiltDefinition
from driftway.store.writes.workers import WorkerInfo
from tests.replay.driver import Run
from tests.replay.support import work

SITES = 3
BEFORE = ("absent", -1, -1)


def source_of(sites, edits):
    """A site is (call, lowest, highest). Each version takes a different number of steps."""
    lines = ["from driftway.workflow import *", "from tests.replay.support import work"]
    lines += ["class W(Workflow):", "    async def handle(self):", f"        edits = {edits}"]
    for number, (call, low, high) in enumerate(sites):
        id = repr(f"c{number}")
        version = {
            "absent": f"{high}",
            "patched": f"1 if patched({id}) else -1",
            "deprecate_patch": f"deprecate_patch({id}) or 1",
            "get_version": f"get_version({id}, {low}, {high})",
        }[call]
        lines += [f"        for _ in range(max({version}, 0)): await work({number})"]
        lines += ["        await asyncio.sleep(1)"]
    return "\n".join(["import asyncio", *lines, ""])


class World:
    def __init__(self, random, app_for):
        self.random, self.app_for = random, app_for
        self.sites, self.edits, self.marker = (BEFORE,) * SITES, 0, None
        self.stored, self.runs, self.fleet = {}, [], []
        self.lines = {}
        self.deploy(self.sites, None)

    def deploy(self, sites, marker, beside=False):
        self.sites, self.marker, self.app = sites, marker, self.app_for(sites, self.edits)
        definition = self.app.workflows["W"]
        self.stored.setdefault(definition.fingerprint, definition.change_points)
        self.lines[definition.fingerprint] = definition.lines
        self.fleet = [*(self.fleet if beside else ()), (definition, marker)]

    def lineage(self):
        stored = [
            BuiltDefinition("W", *entry, lines=self.lines[entry[0]])
            for entry in self.stored.items()
        ]
        return Lineage(stored, [definition.fingerprint for definition, _ in self.fleet])

    def exports(self):
        for run in self.runs:
            turns = [e.Turn(at, e.decode_events(text)) for at, text in run.rows]
            started = turns[0].events[0]
            yield Export(
                format=FORMAT, workflow_id="wf", run_id="run", type="W", queue="default",
                compatibility=started.compatibility, status="running", start=None, unread=[],
                fingerprint=started.workflow_definition_fingerprint, turns=turns,
                change_points=self.stored[started.workflow_definition_fingerprint],
            )  # fmt: skip

    def is_green(self, sites, marker):
        app = self.app_for(sites, self.edits)
        builder = ReportBuilder(
            RunChecker(app, marker, None, self.lineage(), ContractChecker(app)), False
        )
        builder.add(self.exports())
        return builder.report(True, {}).ok

    def advice(self):
        live_workers = [
            WorkerInfo("", "w", "", marker or "", ["*"], ["default"], ["W"], [d.fingerprint], [])
            for d, marker in self.fleet
        ]
        counter = PatchCounter(self.app, self.marker, live_workers, self.lineage())
        counter.add(self.exports() if counter.types else ())
        return counter.patches()

    def start(self):
        definition, marker = self.random.choice(self.fleet)
        run = Run(definition.cls, worker=marker)
        run.stored = self.stored
        self.runs.append(run.start(marker=marker))

    def move(self, run):
        """One turn, on any worker that can take it. Raises `Blocked` if none can."""
        for place, (definition, marker) in enumerate(
            self.random.sample(self.fleet, len(self.fleet))
        ):
            try:
                run.deploy(definition.cls, marker)
                run.complete("work") if run.open else run.wait(1)
                break
            except Blocked:
                if place == len(self.fleet) - 1:
                    raise
        run.evict()
        if run.closing:
            self.runs.remove(run)

    def simulate_traffic(self):
        for _ in range(self.random.randrange(3)):
            self.start()
        for _ in range(self.random.randrange(12)):
            if self.runs:
                self.move(self.random.choice(self.runs))

    def drain(self):
        while self.runs:
            self.move(self.runs[0])


def with_site(sites, number, site):
    return (*sites[:number], site, *sites[number + 1 :])


def apps(load):
    @functools.cache
    def app_for(sites, edits):
        return App({"W": define(load(source_of(sites, edits)).W)}, {"work": work})

    return app_for


def test_following_the_advice_of_patches_never_blocks_a_run(load):
    random, app_for, followed = Random(4), apps(load), Counter()
    for _ in range(25):
        world = World(random, app_for)
        for turn in range(16):
            world.simulate_traffic()
            if random.random() < 0.5:
                world.fleet = world.fleet[-1:]
            marker, number = random.choice([world.marker, f"m{turn}"]), random.randrange(SITES)
            call, low, high = world.sites[number]
            if world.sites[number] == BEFORE:
                new = ("get_version" if number else "patched", -1, 1)
            elif call == "get_version" and high == 1:
                new = (call, low, 2)
            elif call == "absent":
                world.edits, new = 1 - world.edits, world.sites[number]
            else:
                [patch] = [p for p in world.advice() if p.change_id == f"c{number}"]
                followed[patch.next_step] += 1
                new = {
                    "keep": (call, low, high),
                    "deprecate_patch": ("deprecate_patch", 1, 1),
                    "raise_min_supported": (call, patch.next_min_supported, high),
                    "remove": ("absent", high, high),
                }[patch.next_step]
                world.simulate_traffic()  # The edit takes time to ship.
            world.deploy(with_site(world.sites, number, new), marker, random.random() < 0.3)
        world.fleet = world.fleet[-1:]
        world.drain()
    assert len(followed) == 4 and min(followed.values()) >= 5, followed


def test_a_passing_check_is_never_followed_by_a_block(load):
    random, app_for, verdicts = Random(5), apps(load), Counter()
    patch = [BEFORE, ("patched", -1, 1), ("deprecate_patch", 1, 1), ("absent", 1, 1)]
    ranges = [("get_version", *bounds) for bounds in [(-1, 1), (-1, 2), (1, 2), (2, 2)]]
    for _ in range(40):
        world = World(random, app_for)
        for _ in range(12):
            world.simulate_traffic()
            number, marker = random.randrange(2), random.choice([None, "a", "b"])
            site = random.choice([BEFORE, *ranges, ("absent", 2, 2)] if number else patch)
            sites = with_site(world.sites, number, site)
            verdicts[green := world.is_green(sites, marker)] += bool(world.runs)
            if green:
                world.deploy(sites, marker)
        world.drain()
    assert min(verdicts[True], verdicts[False]) > 50, verdicts
