"""The cases by name."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from benchmarks.wide import calls, flows, payloads, stored
from benchmarks.wide.environment import CaseEnvironment, Timings


class Case(NamedTuple):
    usual: int
    """It is also run at ten times this size."""
    title: str
    """What the size counts."""
    measure: Callable[[CaseEnvironment, int], Awaitable[Timings]]


def _one_run(workflow: type, item: str) -> Callable[[CaseEnvironment, int], Awaitable[Timings]]:
    return partial(calls.one_large_run, workflow, item)


CASES = {
    "sync-1": Case(200, "runs from SyncClient in 1 thread", partial(calls.sync_client, 1)),
    "sync-16": Case(1000, "runs from SyncClient in 16 threads", partial(calls.sync_client, 16)),
    "plain-runs": Case(1000, "runs of 3 plain-def activities", calls.plain_activities),
    "plain-at-once": Case(
        1000, "plain-def activities at once", _one_run(flows.ThreadsAtOnce, "activity")
    ),
    "children-at-once": Case(1000, "children at once", _one_run(flows.ChildrenAtOnce, "child")),
    "children-in-sequence": Case(
        100, "children in sequence", _one_run(flows.ChildrenInSequence, "child")
    ),
    "updates": Case(300, "updates to one run", calls.updates),
    "queries": Case(300, "runs of 10 steps, each queried once", calls.queries),
    "timers-many-runs": Case(10_000, "runs whose timers are due at once", stored.timers),
    "timers-one-run": Case(
        2000, "timers of one run, due at once", _one_run(flows.TimersAtOnce, "timer")
    ),
    "hot-run": Case(2000, "signals to one run from 3 workers", calls.hot_run),
    "payloads-small": Case(1, "KB, to an activity and back", payloads.round_trips),
    "payloads-large": Case(100, "KB, to an activity and back", payloads.round_trips),
    "cold-run": Case(5000, "steps of a run that a new worker wakes", stored.cold_run),
    "backlog": Case(50_000, "runs of 1 activity, started with no worker", stored.backlog),
    "check": Case(2000, "open runs of 10 steps under dw check", stored.check),
    "lists": Case(100_000, "runs to list from", stored.lists),
    "cold-start": Case(1000, "runs to list from, by a new dw process", stored.cold_start),
}
