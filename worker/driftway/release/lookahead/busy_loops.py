"""Find a loop that has lost its wait, and would now call an activity over and over.

A loop with no wait is not wrong in itself, as in a batch job. So the histories must show that the
workflow always waited between two calls, and the loop must go on whatever its activities return.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from driftway.definition import Definition
from driftway.model import events as e
from driftway.model.exports import Export
from driftway.release.findings import Problem
from driftway.release.lookahead.explorer import Reached, advance, execution_of, new_run
from driftway.release.lookahead.inputs import Doubt, Inputs, Move
from driftway.release.lookahead.places import Place
from driftway.release.statements import location_of
from driftway.replay import Blocked, Execution
from driftway.worker.workflows.watchdog import WATCHDOG

_CALLS = 100
"""This many calls in a row count as a loop without end."""
_MOVES = 1_000
_RESULTS = 4
_CURE = "Put a sleep or a wait back in the loop. If it needs none, accept this finding."


class BusyLoops:
    """Learns which activities one workflow repeats only after a wait, and tests that on a build."""

    def __init__(self, definition: Definition, inputs: Inputs, marker: str | None) -> None:
        self._definition = definition
        self._inputs = inputs
        self._marker = marker
        self._after_wait: set[str] = set()
        self._without_wait: set[str] = set()
        self._starts: dict[tuple[Place, str | None], Reached] = {}

    def learn(self, run: Export) -> None:
        """Note how a real run repeated its activities."""
        for name, waited in _repeats(run.turns):
            if not waited:
                self._without_wait.add(name)
            elif run.fingerprint != self._definition.fingerprint:  # Only an edit can lose a wait.
                self._after_wait.add(name)

    def observe(self, reached: Reached) -> None:
        """Keep the first future at each place that has just called such an activity."""
        if reached.place and reached.doubt < Doubt.UNTYPED and self._paced_calls(reached.run):
            # The fingerprint decides which branch of a patch the run will take.
            self._starts.setdefault((reached.place, reached.run.fingerprint), reached)

    def problems(self) -> Iterator[tuple[Reached, Problem]]:
        type, where = self._definition.name, location_of(self._definition.interface.body)
        for reached in self._starts.values():
            name = self._repeated(reached.run, 0)
            if name and all(self._repeated(reached.run, n) for n in range(1, _RESULTS)):
                cause = (
                    f"This build would call {name} {_CALLS} times or more with no timer or message "
                    "in between. Earlier runs always waited before they called it again."
                )
                yield reached, Problem("busy loop", type, where, cause, _CURE)
                return

    def _paced_calls(self, run: Export) -> list[str]:
        """Return the calls in the run's last turn that histories repeat only after a wait."""
        paced = self._after_wait - self._without_wait
        events = run.turns[-1].events if run.turns else ()
        return [c.name for c in events if isinstance(c, e.ActivityScheduled) and c.name in paced]

    def _repeated(self, run: Export, choice: int) -> str | None:
        """Return the activity that is called without end, if each returns its result `choice`."""
        calls: Counter[str] = Counter()
        with WATCHDOG, suppress(Blocked):  # The main search reports blocks.
            for _, later in zip(range(_MOVES), self._turns(run, choice), strict=False):
                calls.update(set(self._paced_calls(later)))
                for name, count in calls.most_common(1):
                    if count == _CALLS:
                        return name
        return None

    def _turns(self, run: Export, choice: int) -> Iterator[Export]:
        """Yield the run after each turn, through continue-as-new, until it waits or ends."""
        while True:
            execution = execution_of(self._definition, self._inputs, self._marker, run, [])
            try:
                execution.replay_all(WATCHDOG.each(run.turns, execution))
                while not execution.closed:
                    if not (moves := self._moves(execution, run)):
                        return
                    WATCHDOG.watch(execution)
                    run = advance(execution, run, moves[choice % len(moves)])
                    yield run
            finally:
                execution.discard()
                WATCHDOG.watch(None)
            if not isinstance(ending := run.turns[-1].events[-1], e.WorkflowContinuedAsNew):
                return
            run = replace(
                new_run(self._definition, e.Start(ending.args)), compatibility=self._marker
            )

    def _moves(self, execution: Execution, run: Export) -> list[Move]:
        """Return the start, or else the most realistic results of the open activities."""
        if not run.turns:
            return self._inputs.first_moves(run)
        moves = [
            move
            for move in self._inputs.moves(execution, len(run.turns))
            if move.inputs and isinstance(move.inputs[0], e.ActivityCompleted)
        ]
        return [move for move in moves if move.doubt == moves[0].doubt]


def _repeats(turns: list[e.Turn]) -> Iterator[tuple[str, bool]]:
    """Yield each repeated call, and whether the run had a time with no open activity before it."""
    if turns and any(isinstance(last, e.WorkflowContinuedAsNew) for last in turns[-1].events[-1:]):
        # The run stands in for its next generation, which begins with no wait.
        turns = [*turns[:-1], e.Turn(0, turns[-1].events + turns[0].events), *turns[1:]]
    open_steps: set[int] = set()
    waited: dict[str, bool] = {}
    for turn in turns:
        for event in turn.events:
            if isinstance(event, e.ActivityScheduled):
                if event.name in waited:
                    yield event.name, waited[event.name]
                waited[event.name] = False
                open_steps.add(event.step)
            elif isinstance(event, e.ActivityOutcome):
                open_steps.discard(event.step)
        if not open_steps:
            waited = dict.fromkeys(waited, True)
