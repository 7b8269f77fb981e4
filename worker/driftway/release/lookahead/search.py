"""The look-ahead of one check: choose the runs to explore, explore them, and report what blocks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from driftway.definition import App, Definition
from driftway.model import events as e
from driftway.model.exports import Export
from driftway.model.locations import format_location
from driftway.model.status import OPEN, Block
from driftway.release.contracts.checker import ContractChecker
from driftway.release.findings import Coverage, Kind, Problem
from driftway.release.lookahead.busy_loops import BusyLoops
from driftway.release.lookahead.changed_values import reused_changes
from driftway.release.lookahead.evidence import Verdict, judge
from driftway.release.lookahead.explorer import MOVES, Crash, Explorer, Line, Reached, new_run
from driftway.release.lookahead.futures import Futures, OldBuild, Request, differences
from driftway.release.lookahead.inputs import Inputs, RealValues
from driftway.release.lookahead.mixed_results import mixed_results
from driftway.release.lookahead.places import Place, Variety, literals_of, place_of
from driftway.release.lookahead.queries import query_problems
from driftway.release.replay import blocked_problem
from driftway.replay import Blocked, Deployment, Execution
from driftway.worker.workflows.watchdog import WATCHDOG

_RUNS_PER_PLACE = 16
_KEPT_EVENTS = 200_000
"""Past this many events in the chosen runs' histories, each new place gets only one run."""
_RUNS_LEARNED_FROM = 200
_NEW_RUNS = 4
_SECOND_OPINION_MOVES = 300
_SECOND_OPINIONS = 10

Expected = Callable[[str, Block], bool]
"""Says whether a block of this workflow is known already, and so is not reported."""
Found = tuple[str | None, Problem]
"""A problem, and the workflow id of the run that has it. None stands for a run not yet started."""


class LookAhead:
    """Owns the runs that one check has chosen to explore.

    The check shows it each run that replays, and calls `problems` once at the end.
    """

    def __init__(
        self,
        app: App,
        marker: str | None,
        old_build: OldBuild | None = None,
        expected: Expected | None = None,
    ) -> None:
        self._expected = expected
        self._app = app
        self._marker = marker
        self._old_build = old_build
        self._real = RealValues()
        self._sources: list[Export] = []
        """The runs that `_real` has taken a value from."""
        self._workflows: dict[str, _Workflow] = {}

    @property
    def types(self) -> list[str]:
        """The workflows of which a run has replayed."""
        return list(self._workflows)

    def observe(self, run: Export, execution: Execution) -> None:
        """Note where a run that has just replayed waits."""
        if (workflow := self._workflows.get(run.type)) is None:
            definition = execution.definition
            workflow = self._workflows[run.type] = _Workflow(
                definition, self._real, self._marker, self._expected
            )
        if workflow.observe(run, execution) or workflow.seen <= _RUNS_LEARNED_FROM:
            self._learn(run)

    def exclude(self, run: Export) -> None:
        """Leave out a run that has failed the check already."""
        if workflow := self._workflows.get(run.type):
            workflow.exclude(run)

    def add_closed(self, run: Export, by_live_code: bool) -> None:
        """Take values from a closed run. If live workers have its code, open runs may follow it."""
        self._learn(run)
        if by_live_code:
            self._workflows[run.type].add_precedent(run)

    def problems(self, contracts: ContractChecker) -> Iterator[Found]:
        old: dict[str, Futures] = {}
        if self._old_build is not None:
            groups = {name: workflow.groups() for name, workflow in self._workflows.items()}
            old = self._old_build.explore(Request(self._marker, groups, self._sources))
        for name, workflow in self._workflows.items():
            yield from workflow.problems(old.get(name))
            yield from workflow.loop_problems(contracts)

    def coverage(self) -> Coverage:
        workflows = self._workflows.values()
        return Coverage(
            places=sum(len(workflow.waiting) for workflow in workflows),
            runs=sum(len(workflow.chosen) for workflow in workflows),
            reached=sum(len(workflow.reached) for workflow in workflows),
            turns=sum(workflow.turns for workflow in workflows),
            compared=sum(workflow.compared for workflow in workflows),
            incomplete=[name for name, found in self._workflows.items() if found.exhausted],
        )

    def _learn(self, run: Export) -> None:
        if workflow := self._workflows.get(run.type):
            workflow.loops.learn(run)
        if self._real.learn(run) and self._old_build is not None:
            self._sources.append(run)


class _Workflow:
    """The look-ahead of one workflow type."""

    def __init__(
        self,
        definition: Definition,
        real: RealValues,
        marker: str | None,
        expected: Expected | None,
    ) -> None:
        self._definition = definition
        self._expected = expected
        self._marker = marker
        self._inputs = Inputs(definition, real)
        self._variety = Variety(literals_of(definition))
        self._starts: dict[bytes, e.Start] = {}
        self._kept: Counter[Place] = Counter()
        self._kept_events = 0
        self._failed = False
        self._precedents: list[tuple[Place, str, Problem]] = []
        self._futures_of: dict[int, list[Reached]] = {}
        self.loops = BusyLoops(definition, self._inputs, marker)
        self.seen = self.turns = self.compared = 0
        self.waiting: Counter[Place] = Counter()
        self.chosen: list[tuple[Export, Place]] = []
        self.reached: set[Place] = set()
        self.exhausted = False

    def observe(self, run: Export, execution: Execution) -> bool:
        """Count the run at its place. Return whether it was chosen to be explored."""
        self.seen += 1
        if len(self._starts) < _NEW_RUNS and execution.instance is not None:
            started = execution.started
            start = e.Start(started.args.copy(), (), started.headers, started.attributes)
            self._starts.setdefault(bytes(start.args), start)
        if run.status not in OPEN or execution.closed:
            return False
        stacks = execution.waiting_frames()
        place = place_of(execution, stacks)
        self.waiting[place] += 1
        if self._kept[place] >= (_RUNS_PER_PLACE if self._kept_events < _KEPT_EVENTS else 1):
            return False
        features = self._variety.features(execution, stacks)
        features.append(("born", (run.fingerprint, run.compatibility, run.status)))
        features += [("unread", (type(m), getattr(m, "name", None))) for m in run.unread]
        if run.start is not None:
            features.append(("arguments", str(bytes(run.start.args))))
        if not self._variety.is_new(place, features):
            return False
        self._kept[place] += 1
        self._kept_events += sum(len(turn.events) for turn in run.turns)
        self.chosen.append((run, place))
        return True

    def exclude(self, run: Export) -> None:
        self._failed = True
        if self.chosen and self.chosen[-1][0].run_id == run.run_id:
            self.chosen.pop()

    def add_precedent(self, run: Export) -> None:
        """Remember where this build cannot replay what live code did in a closed run."""
        # A run that takes the last turn is closed, and no worker replays it again.
        count, _, problem = self._replay(run, run.turns[:-1])
        if problem is not None:
            _, place, _ = self._replay(run, run.turns[:count])
            self._precedents.append((place, run.workflow_id, problem))

    def groups(self) -> list[list[Export]]:
        """Return the runs to search from: the open ones, and then new ones with real arguments."""
        fresh = [new_run(self._definition, start) for start in self._starts.values()]
        return [
            [run for run, _ in self.chosen],
            [replace(r, compatibility=self._marker) for r in fresh],
        ]

    def problems(self, old: Futures | None) -> Iterator[Found]:
        groups = self.groups()
        crashes, able_to_reach = self._explore(groups[0], MOVES)
        found = list(self._crash_problems(crashes, old, is_open=True))
        reuses = reused_changes(self._definition, self._inputs, self._marker, self.chosen)
        for reached, problem in reuses:
            path = self._path(reached.origin, [move.description for move in reached.path])
            found.append((reached.origin.workflow_id, replace(problem, path=path)))
        found += [
            (r.workflow_id, p) for r in groups[0] for p in query_problems(self._definition, r)
        ]
        if not self._failed:  # Otherwise open runs have probably shown the same divergence.
            found += self._race_problems(able_to_reach)
        later = list(
            self._crash_problems(self._explore(groups[1], MOVES // 4)[0], old, is_open=False)
        )
        if old is not None:
            self.compared = len(old.futures)
            for future, problem in differences(self._definition, groups, old):
                run = groups[future.group][future.run]
                problem = replace(problem, path=self._path(run, future.path))
                if future.group == 0:
                    found.append((run.workflow_id, problem))
                else:
                    later.append((None, replace(problem, kind="different for new runs")))
        # One line of code gets one finding, from the first search that showed it.
        kinds: dict[str, Kind] = {}
        reported = set()
        for id, problem in sorted([*found, *later], key=lambda item: not item[1].fails(False)):
            kind = kinds.setdefault(problem.location, problem.kind)
            if kind == problem.kind and (id, problem.location) not in reported:
                reported |= {(id, problem.location), (None, problem.location)}
                yield id, problem

    def loop_problems(self, contracts: ContractChecker) -> Iterator[Found]:
        """Yield what would go wrong in repeating an activity. Call this after `problems`."""
        runs = [run for run, _ in self.chosen]
        yield from mixed_results(self._definition, self._inputs, self._marker, contracts, runs)
        for reached, problem in self.loops.problems():
            run = reached.origin
            path = self._path(run, [move.description for move in reached.path])
            is_open = any(run is chosen for chosen in runs)
            yield run.workflow_id if is_open else None, replace(problem, path=path)

    def _explore(
        self, runs: list[Export], moves: int
    ) -> tuple[list[Reached], dict[Place | str, Export]]:
        """Return the crashes ahead, and a run that can reach each place and each `file:line`."""
        explorer = Explorer(self._definition, self._inputs, self._marker, moves)
        crashes: dict[object, Reached] = {}
        places: dict[Place, Export] = {}
        lines: dict[Line, Export] = {}
        for reached in explorer.explore(runs):
            self.turns += 1
            self.loops.observe(reached)
            lines |= dict.fromkeys(reached.lines - lines.keys(), reached.origin)
            if reached.place is not None:
                places.setdefault(reached.place, reached.origin)
            elif (crash := reached.crash) is not None:
                if self._expected and self._expected(self._definition.name, crash.block):
                    continue
                key = (id(reached.origin), crash.block.error, crash.block.location, reached.doubt)
                crashes.setdefault(
                    (*key, reached.path[-1:] and reached.path[-1].description), reached
                )
        self.reached |= places.keys()
        self.exhausted |= explorer.exhausted
        ahead: dict[Place | str, Export] = {format_location(*at): run for at, run in lines.items()}
        ahead.update(places.items())
        ahead.update((place, run) for run, place in self.chosen)
        return sorted(crashes.values(), key=lambda r: (r.doubt, len(r.path))), ahead

    def _other_futures(self, run: Export) -> list[Reached]:
        """Search from one run alone. The shared search skips what other runs have shown."""
        if id(run) not in self._futures_of:
            # Past the limit, runs that crash alike share a second opinion.
            if len(self._futures_of) >= _SECOND_OPINIONS:
                return [found for futures in self._futures_of.values() for found in futures]
            explorer = Explorer(self._definition, self._inputs, self._marker, _SECOND_OPINION_MOVES)
            self._futures_of[id(run)] = [r for r in explorer.explore([run]) if r.crash is None]
        return self._futures_of[id(run)]

    def _crash_problems(
        self, crashes: Iterable[Reached], old: Futures | None, is_open: bool
    ) -> Iterator[Found]:
        first: dict[tuple[str, str, Kind], Problem] = {}
        for reached in crashes:
            run, crash = reached.origin, reached.crash
            assert crash is not None
            verdict = judge(reached, crash, partial(self._other_futures, run))
            if verdict is Verdict.NOISE:
                continue
            path = [move.description for move in reached.path]
            kind: Kind = "blocks ahead" if verdict is Verdict.BUG else "may block ahead"
            if old is not None and old.has_crash(crash.block, path):
                kind = "blocks in both builds"
            if run.status == "blocked" and len(path) == 1:
                kind = "still blocked"  # The deploy makes it no worse.
            problem = replace(self._describe(reached, crash, kind), path=self._path(run, path))
            # The message may quote each path's own values.
            problem = first.setdefault((crash.block.error, problem.location, kind), problem)
            yield run.workflow_id if is_open else None, problem

    def _describe(self, reached: Reached, crash: Crash, kind: Kind) -> Problem:
        problem = blocked_problem(reached.run, crash.block, crash.error, self._definition)
        cure = problem.cure
        if kind == "may block ahead":
            cure = "These inputs are simulated. If real ones can look like them, fix the code."
        elif isinstance(crash.error, UnboundLocalError):
            cure = "Give the variable a value on every path, including the old branch of a patch."
        return replace(problem, kind=kind, cure=cure)

    def _race_problems(self, able_to_reach: dict[Place | str, Export]) -> Iterator[Found]:
        for place, precedent, problem in self._precedents:
            # The closed run may have taken several inputs in one turn, and never waited there.
            run = able_to_reach.get(place) or able_to_reach.get(problem.location)
            who = "a run that starts before the deploy" if run is None else run.workflow_id
            path = f"Live workers took {precedent} this way, and could do the same to {who}."
            kind: Kind = "new runs could diverge" if run is None else "old workers could diverge"
            yield None if run is None else run.workflow_id, replace(problem, kind=kind, path=path)

    def _path(self, run: Export, moves: list[str]) -> str:
        place = next((place for chosen, place in self.chosen if chosen is run), None)
        start = "A new run"
        if place is not None:
            start = f"{run.workflow_id} has not begun"
            if run.turns:
                start = f"{run.workflow_id} waits at {', '.join(place.locations)}"
            if others := self.waiting[place] - 1:
                start += f", like {others:,} more"
        return " -> ".join([start, *moves])

    def _replay(self, run: Export, turns: list[e.Turn]) -> tuple[int, Place, Problem | None]:
        """Return how many of the turns replay, the place after them, and why the next does not."""
        execution, count, problem = Execution(self._definition, Deployment()), 0, None
        with WATCHDOG:
            try:
                for turn in WATCHDOG.each(turns, execution):
                    execution.replay(turn)
                    count += 1
            except Blocked as blocked:
                problem = blocked_problem(run, blocked.block, execution.error, self._definition)
            place = place_of(execution, execution.waiting_frames())
            execution.discard()
            WATCHDOG.watch(None)
        return count, place, problem
