"""Take a failed run on from the step that failed.

A retry is a reset to the turn before the failure arrived, with three differences. Steps that were
open then and have since succeeded get their outcomes again. Steps that began later and succeeded
are listed in `WorkflowReset.finished`. And children that failed, or that the failure stopped, are
retried in the same way, in the same transaction. A retry that could repeat a finished step is
refused.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from driftway.client import reset
from driftway.client.actions.performing import ActionResult, Effect, Target
from driftway.client.actions.retry_points import FreshValues, History, Step
from driftway.client.errors import ActionRefusedError
from driftway.model import events as e
from driftway.model.blob_references import placeholders_in, with_values
from driftway.model.blobs.recent import RecentValues
from driftway.model.reuse import digest_of
from driftway.model.status import OPEN, RETRYABLE
from driftway.store.blobs import loading
from driftway.store.reads import run_rows
from driftway.store.reads.run_rows import RunRow
from driftway.store.results import Notification
from driftway.store.writes import actions, resets
from driftway.store.writes.resets import ResetPlan

_STEPS_NAMED = 10


class _Restart(Struct, frozen=True):
    run: RunRow
    plan: ResetPlan | None
    """None for an open child that only has to lose its unread cancel."""
    cancels: list[int]
    """The inbox entries to withdraw."""


class _Planner:
    """Plans the retry of one run and its descendants, children first. It writes nothing."""

    def __init__(self, target: Target, reason: str, *, locking: bool) -> None:
        self._target = target
        self._database = target.transaction
        self._reason = reason
        self._locking = locking
        self._recent = RecentValues()
        self.restarts: list[_Restart] = []
        self.undone: list[str] = []

    async def plan(self, step: str | None) -> str:
        """Plan the whole retry, and return its summary."""
        run = self._target.run
        if run.status not in RETRYABLE:
            raise self._target.refusal(
                f"Its status is {run.status}, and only a run that failed or timed out can be "
                "retried. To go back to an earlier turn, reset it."
            )
        history = await self._history(run)
        keep, where = self._point(run, history) if step is None else self._chosen(history, step)
        await self._restart(run, history, keep)
        summary = f"The run goes on from {where}."
        if children := len(self.restarts) - 1:
            summary += f" So {'do' if children > 1 else 'does'} {_count(children, 'child run')}."
        if self.undone:
            summary += (
                f" Undo or clean-up steps had already run: {_first(self.undone)}. "
                "The steps that they undid are not repeated."
            )
        return summary

    async def _history(self, run: RunRow) -> History:
        unread = await resets.unread_outcomes(self._database, run)
        turns = await run_rows.history_by_reference(self._database, run)
        read = self._database.envelope.read_references
        return History(turns, [read(e.decode_delivery, body) for body in unread])

    async def _with_payloads(self, command: e.StepCommand) -> e.StepCommand:
        values = await loading.load(self._database, placeholders_in(command), self._recent.values)
        for value in values.values():
            self._recent.add(value)
        return with_values(command, {id: value.data for id, value in values.items()})

    def _chosen(self, history: History, step: str) -> tuple[int, str]:
        failed = history.failed_steps()
        for each in failed:
            if step in (str(each.command.step), each.command.name):
                return each.ended - 1, str(each)
        raise self._target.refusal(f"No failed step matches {step!r}. {_listed(failed)}")

    def _point(self, run: RunRow, history: History) -> tuple[int, str]:
        """Return how many turns to keep, and where that is in words."""
        last = len(history.turns) - (run.status not in OPEN)
        ending = history.turns[-1].events[-1] if history.turns else None
        if not isinstance(ending, e.WorkflowFailed):
            cancelled = history.first_turn_with(e.CancelRequested)
            keep = last if cancelled is None or run is self._target.run else cancelled - 1
            return keep, "where it stopped"
        if (cause := history.cause_of(ending.failure)) is not None:
            return cause.ended - 1, str(cause)
        if (turn := history.expired_timer(ending.failure)) is not None:
            return turn - 1, "the wait that timed out"
        failed = history.failed_steps()
        hint = f". {_listed(failed)} To go on from one, name it" if failed else ""
        return last, f"its last turn, because its own code raised the error{hint}"

    async def _restart(self, run: RunRow, history: History, keep: int) -> None:
        await reset.require_latest(self._database, run)
        cancels = [] if run is self._target.run else await self._unread_cancels(run)
        steps = [s for s in history.steps.values() if s.started <= keep and not 0 < s.ended <= keep]
        stopping = {
            event.step
            for turn in history.turns[:keep]
            for event in turn.events
            if isinstance(event, e.ActivityCancelRequested | e.ChildCancelRequested)
        }
        settled = [
            s
            for s in steps
            if s.succeeded or s.command.step in stopping or isinstance(s.command, e.Send)
        ]
        outcomes = [s.outcome for s in sorted(settled, key=lambda s: s.ended) if s.outcome]
        finished = await self._finished_after(run, history, keep)
        if finished and not keep:
            raise self._target.refusal(
                f"{run.workflow_id} would have to start again, and repeat finished steps. "
                "To do that, reset it to turn 0."
            )
        plan = await reset.plan(self._database, run, history.turns, keep, self._reason, outcomes)
        await self._restart_children(
            [s for s in steps if not s.succeeded and s.command.step not in stopping], history
        )
        of = "" if run is self._target.run else f" of {run.workflow_id}"
        self.undone += [f"{step}{of}" for step in history.clean_up(keep)]
        plan = replace(plan, event=replace(plan.event, finished=tuple(finished)))
        self.restarts.append(_Restart(run, plan, cancels))

    async def _finished_after(
        self, run: RunRow, history: History, keep: int
    ) -> list[e.FinishedStep]:
        """Return the outcomes to reuse for the steps that began after turn `keep`, or refuse."""

        def refusal(why: str) -> ActionRefusedError:
            return self._target.refusal(
                f"A retry could repeat finished work: {why}. If that is safe, use "
                f"`dw workflow:reset` to take {run.workflow_id} back to turn {keep}."
            )

        steps, fresh = history.started_after(keep), FreshValues(history.turns, keep, run.run_id)
        children = await self._uncompleted_children(steps)
        finished = []
        for step in steps:
            outcome = step.outcome if step.succeeded else None
            if (child := children.get(step.command.step)) is not None:
                began = f"the child {child.workflow_id} began after the failure"
                if child.status == "completed":  # It outlived its parent, which never heard.
                    closing = (await self._history(child)).turns[-1].events[-1]
                    assert isinstance(closing, e.WorkflowCompleted)
                    outcome = e.ChildClosed(step.command.step, closing)
                elif child.status in OPEN:
                    raise refusal(f"{began} and is still open, so let it close first")
                elif await self._has_finished_steps(child):
                    raise refusal(f"{began}, finished some steps, and would start again")
            if outcome is not None:
                command = await self._with_payloads(step.command)
                if value := fresh.given_to(command, step.started):
                    raise refusal(
                        f"{step} began after the failure and finished, and its arguments may "
                        f"include {value}, which would change"
                    )
                finished.append(e.FinishedStep(digest_of(command), outcome))
        finished += history.unused_from_earlier_retry()
        if finished and (worker := await resets.worker_of_earlier_release(self._database, run)):
            raise refusal(
                f"the worker {worker} has an earlier Driftway, which cannot reuse steps that "
                "began after the failure, so upgrade it first"
            )
        return finished

    async def _uncompleted_children(self, steps: Iterable[Step]) -> dict[int, RunRow]:
        """Return, by step number, the children that their parent has not seen complete."""
        numbers = {
            step.command.run_id: step.command.step
            for step in steps
            if isinstance(step.command, e.ChildStarted) and not step.succeeded
        }
        rows = await actions.rows(self._database, list(numbers)) if numbers else {}
        return {numbers[chain]: row for chain, row in rows.items()}

    async def _has_finished_steps(self, run: RunRow) -> bool:
        if run.status == "completed" or run.generation > 0:
            return True
        steps = (await self._history(run)).steps.values()
        if any(step.succeeded for step in steps):
            return True
        for child in (await self._uncompleted_children(steps)).values():
            if await self._has_finished_steps(child):
                return True
        return False

    async def _restart_children(self, steps: list[Step], parent: History) -> None:
        started = {s.command.run_id: s.command for s in steps if type(s.command) is e.ChildStarted}
        if not started:
            return
        if self._locking:
            rows = await actions.lock(self._database, list(started), related=True)
        else:
            rows = await actions.rows(self._database, list(started))
        asked_to_stop = {
            event.run_id
            for turn in parent.turns
            for event in turn.events
            if isinstance(event, e.ChildCancelRequested)
        }
        for chain, child in rows.items():
            stopped = chain in asked_to_stop or started[chain].on_parent_close == "cancel"
            if child.status == "completed" or (child.status in OPEN and not stopped):
                continue
            history = await self._history(child)
            if child.status not in OPEN or history.first_turn_with(e.CancelRequested):
                await self._restart(child, history, self._point(child, history)[0])
            elif cancels := await self._unread_cancels(child):
                self.restarts.append(_Restart(child, None, cancels))

    async def _unread_cancels(self, run: RunRow) -> list[int]:
        unread = await actions.unread_messages(self._database, run.chain)
        return [n for n, message in unread.items() if isinstance(message, e.CancelRequested)]


async def retry(step: str | None, reason: str, target: Target) -> Effect:
    planner, transaction = _Planner(target, reason, locking=True), target.transaction
    summary = await planner.plan(step)
    notifications: list[Notification] = []
    for restart in planner.restarts:
        for number in restart.cancels:
            await actions.withdraw(transaction, restart.run.chain, number)
        if restart.plan is None:
            await actions.fence_out_turn(transaction, restart.run.chain)
        else:
            notifications += await reset.apply(transaction, restart.run, restart.plan)
    descendants = [each.run.chain for each in planner.restarts if each.run is not target.run]
    return Effect(summary, notifications, undone=planner.undone, descendants=descendants)


async def preview(step: str | None, target: Target) -> ActionResult:
    """Return what `retry` would do. The target need not be locked."""
    planner = _Planner(target, "", locking=False)
    return ActionResult(await planner.plan(step), planner.undone)


def _first(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:_STEPS_NAMED])) + (
        ", and more" if items[_STEPS_NAMED:] else ""
    )


def _listed(failed: list[Step]) -> str:
    return f"These failed: {_first(failed)}." if failed else "None has failed."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
