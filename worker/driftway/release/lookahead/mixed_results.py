"""Find a run that has acted on an activity's result, and will get it again with another default.

A stored result has every field, so it keeps its meaning. But if the activity leaves a field to its
default, then editing the class changes the activity's answer in the middle of the run.
"""

from collections.abc import Iterable, Iterator

from driftway.definition import Definition
from driftway.model import events as e
from driftway.model.exports import Export
from driftway.model.histories import open_steps
from driftway.release.contracts.checker import ContractChecker
from driftway.release.findings import Problem
from driftway.release.lookahead.explorer import Explorer
from driftway.release.lookahead.inputs import Doubt, Inputs
from driftway.release.replay import replay_run
from driftway.release.statements import location_of
from driftway.worker.workflows.watchdog import WATCHDOG

_SEARCHES = 30
_MOVES = 100


def mixed_results(
    definition: Definition,
    inputs: Inputs,
    marker: str | None,
    contracts: ContractChecker,
    runs: Iterable[Export],
) -> Iterator[tuple[str, Problem]]:
    """Yield the runs whose steps the old default decided, and that can call the activity again."""
    searches = 0
    for run in runs:
        for name, fields, rewritten in contracts.with_new_defaults(run):
            with WATCHDOG:
                if replay_run(rewritten, definition).complete:
                    continue
            if (searches := searches + 1) > _SEARCHES:
                return
            if name in _calls_ahead(Explorer(definition, inputs, marker, _MOVES), run):
                cause = (
                    f"{name} leaves {', '.join(sorted(fields))} to a default that has changed. "
                    "These runs have acted on the old value, and would next get the new one."
                )
                cure = (
                    f"Pass the old value explicitly in {name}. If its result should change for "
                    "open runs, accept this finding."
                )
                where = location_of(contracts.app.activities[name].fn)
                yield run.workflow_id, Problem("mixed results", run.type, where, cause, cure)


def _calls_ahead(explorer: Explorer, run: Export) -> Iterator[str]:
    yield from (c.name for c in open_steps(run.turns) if isinstance(c, e.ActivityScheduled))
    for reached in explorer.explore([run]):
        if reached.doubt < Doubt.UNTYPED:
            for turn in reached.run.turns[len(run.turns) :]:
                yield from (c.name for c in turn.events if isinstance(c, e.ActivityScheduled))
