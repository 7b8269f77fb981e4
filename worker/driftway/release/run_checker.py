"""Decide whether a build can take over a run, now and at every change point still ahead of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from driftway.definition import App, Definition
from driftway.model import events as e
from driftway.model.changes import DEFAULT_VERSION, ChangePoint
from driftway.model.exports import Export
from driftway.model.histories import open_steps
from driftway.model.status import OPEN
from driftway.release.contracts.checker import ContractChecker
from driftway.release.findings import Kind, Problem
from driftway.release.lineage import Lineage
from driftway.release.replay import Observer, decode_problems, predict_version, replay_run
from driftway.release.services import OtherServices
from driftway.release.undeliverable import set_aside


@dataclass(frozen=True, slots=True)
class RunChecker:
    """Checks runs against one build. `check`, `check_histories` and `upgrade` each make one."""

    app: App
    marker: str | None
    """The build's own compatibility marker."""
    queues: frozenset[str] | None
    """The queues that the build serves, or None if it must take over every run that is checked."""
    lineage: Lineage
    contracts: ContractChecker
    dropped: frozenset[tuple[str, str]] = frozenset()
    """The (type, queue) pairs that an earlier build declared and this one does not serve."""
    others: OtherServices = OtherServices()  # noqa: RUF009 (it is frozen)

    def definition_problems(self) -> list[Problem]:
        return [p for d in self.app.workflows.values() for p in self.lineage.misuses(d)]

    def problems(self, run: Export, observer: Observer | None = None) -> list[Problem]:
        """Return everything that is wrong with this run. Call this inside `with WATCHDOG`."""
        definition = self.app.workflows.get(run.type)
        dropped = (run.type, run.queue) in self.dropped and run.status in OPEN
        if definition is not None:
            notes: list[Problem] = []
            if run.unread and run.status in OPEN:
                run, notes = set_aside(run, definition, self.lineage)
            replayed = replay_run(run, definition, observer=observer)
            problems = replayed.problems + notes
            if replayed.complete and run.status in OPEN:
                for point in definition.change_points.values():
                    answer = replayed.answers.get(point.change_id)
                    if answer is not None or point.change_id not in replayed.out_of_reach:
                        problems += self._change_point_problems(run, definition, point, answer)
                problems += _rolled_back_changes(run, definition)
            if dropped:
                problems.append(self._dropped_queue(run))
        elif self.others.own(run):
            problems = []
        elif run.is_task and self._is_not_a_workflow(run):
            return self._task_problems(run, dropped)
        elif dropped or self.queues is None or (run.queue in self.queues and self.app.workflows):
            cause = f"This build has no workflow named {run.type}."
            cure = (
                f'If it was renamed, keep its old name with name="{run.type}" in its class '
                "statement. Otherwise keep it until its runs have closed."
            )
            return [Problem("missing workflow", run.type, "", cause, cure, run.type, "nothing")]
        else:
            problems = []
        unfinished = _unfinished_activities(run) if run.status in OPEN else []
        problems += self._activity_problems(run, unfinished, definition is not None)
        problems += self.contracts.problems(run, unfinished)
        if (
            definition
            and run.status == "blocked"
            and not any(problem.fails(False) for problem in problems)
        ):
            cause = "These runs are blocked now, although their history replays on this build."
            cure = "See why with `dw workflow:describe`, and make sure that this build fixes it."
            problems.append(Problem("already blocked", run.type, "", cause, cure))
        return problems

    def _dropped_queue(self, run: Export) -> Problem:
        cause = f"These runs are on the queue {run.queue}, which this build does not serve."
        cure = f"Until they close, add --queue {run.queue} to its workers and this check."
        now = ", ".join(sorted(self.queues or ()))
        return Problem("dropped queue", run.type, "", cause, cure, run.queue, now)

    def _is_not_a_workflow(self, run: Export) -> bool:
        """A run that was started by name, and has had no turn, may be of a missing workflow."""
        by_name = run.start is not None and run.start.task is not None and run.start.task.by_name
        return not by_name or run.type in self.app.activities

    def _task_problems(self, run: Export, dropped: bool) -> list[Problem]:
        """Check a plain task. It has no code to replay, so only its call matters."""
        if run.status not in OPEN:
            return []
        if dropped:
            return [self._dropped_queue(run)]
        if (start := run.start) is not None and start.task is not None:
            call = e.ActivityScheduled(1, run.type, start.args, start.task.keywords)
            run = replace(run, start=None, turns=[e.Turn(math.inf, [call])])
        calls = _unfinished_activities(run)
        problems = self._activity_problems(run, calls, own_run=self.queues is None)
        return problems + self.contracts.problems(run, calls)

    def _change_point_problems(
        self, run: Export, definition: Definition, point: ChangePoint, answer: int | None
    ) -> list[Problem]:
        """Check one change point. `answer` is the run's version, or None if not yet reached."""
        id, fingerprint = point.change_id, definition.fingerprint

        def problem(kind: Kind, cause: str, cure: str, version: int) -> list[Problem]:
            code = f"{point.kind}({id!r}), versions {point.min_supported} to {point.max_supported}"
            history = f"version {version}"
            return [Problem(kind, run.type, point.location, cause, cure, history, code)]

        if point.kind == "deprecate_patch":
            if self.lineage.has_removed(run.type, run.fingerprint, id):
                return []
            if answer == DEFAULT_VERSION:
                return problem(
                    "deprecated too early",
                    f"The patch {id!r} is deprecated, and these runs took its old branch.",
                    "Put patched() and the old branch back until they have closed.",
                    answer,
                )
            if answer is None and run.turns and id not in run.change_points:
                return problem(
                    "new branch by deprecation",
                    f"These runs are older than the patch {id!r}, and will take its new branch.",
                    "If they need the old one, keep patched() until they have closed.",
                    DEFAULT_VERSION,
                )
        if answer is not None:
            return []
        version = predict_version(run, point, fingerprint, self.marker)
        if not point.min_supported <= version <= point.max_supported:
            return problem(
                "will block later",
                f"These runs will get version {version} when they reach the change {id!r}.",
                f"Support version {version} until they have closed, or pass in_flight=True.",
                version,
            )
        if version != predict_version(replace(run, compatibility=None), point, fingerprint, None):
            return problem(
                "old branch by marker",
                f"These runs will take the old branch of {id!r} only because their marker is "
                f"{run.compatibility}, and this build's is {self.marker}.",
                "To give them the new one, move them with `dw rollout:upgrade`.",
                version,
            )
        return []

    def _activity_problems(
        self, run: Export, unfinished: Iterable[e.ActivityScheduled], own_run: bool
    ) -> list[Problem]:
        """Check that the build can execute the run's unfinished activities."""
        problems = []
        for call in unfinished:
            queue = call.queue or run.queue
            if queue not in (self.queues or ()) and not (own_run and queue == run.queue):
                if self.queues is not None and call.name in self.app.activities:
                    cause = (
                        f"{call.name} waits on the queue {queue}, which this build does not serve."
                    )
                    cure = "Keep a worker on that queue until those calls have finished."
                    problems.append(Problem("activity on another queue", run.type, "", cause, cure))
                continue
            if (activity := self.app.activities.get(call.name)) is None:
                if call.stub or self.others.take(call.name, queue, run):
                    continue
                cause = (
                    f"The activity {call.name} waits on the queue {queue}, and this build lacks it."
                )
                cure = (
                    f'If it was renamed, give it name="{call.name}" or aliases=["{call.name}"]. '
                    "Otherwise keep it until those calls have finished."
                )
                problems.append(
                    Problem("missing activity", run.type, "", cause, cure, call.name, "nothing")
                )
            else:
                read = partial(activity.signature.decode_call, call.args, call.keywords)
                problems += decode_problems(
                    run.type, "An unfinished activity", activity.fn, call.args, read
                )
        return problems


def _rolled_back_changes(run: Export, definition: Definition) -> list[Problem]:
    return [
        Problem(
            "rolled back change",
            run.type,
            "",
            f"These runs started with the change {id!r}, and this build does not ask for it.",
            "Its workers take them once no live worker has the change. If they need it, keep it.",
        )
        for id, point in run.change_points.items()
        if id not in definition.change_points and not point.is_settled
    ]


def _unfinished_activities(run: Export) -> list[e.ActivityScheduled]:
    ended = {entry.step for entry in run.unread if isinstance(entry, e.ActivityOutcome)}
    return [
        call
        for call in open_steps(run.turns)
        if isinstance(call, e.ActivityScheduled) and call.step not in ended
    ]
