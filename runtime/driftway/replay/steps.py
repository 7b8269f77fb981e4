"""Activities and children: steps that run elsewhere, and whose outcomes come back as inputs."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from driftway.model.errors import LimitError, PayloadError
from driftway.model.events import (
    ActivityCancelled,
    ActivityCancelRequested,
    ActivityCompleted,
    ActivityFailed,
    ActivityScheduled,
    ChildCancelRequested,
    ChildClosed,
    ChildStarted,
    Outcome,
    WorkflowCompleted,
    WorkflowStarted,
)
from driftway.model.failures import ActivityError, ChildError, Failure
from driftway.model.ids import ordered_id
from driftway.model.limits import NAME_LENGTH, PENDING_STEPS
from driftway.model.payloads.serializer import UNTYPED, Serializer, encodes_as
from driftway.model.status import explain, failure_in, status_after
from driftway.replay.arguments import Call, Encoded
from driftway.replay.journal import Journal
from driftway.replay.loop import Future, Loop
from driftway.replay.matching import CallMatcher
from driftway.workflow.activities import Activity
from driftway.workflow.runtime import SCOPES, ChildCall


class Step(Future):
    __slots__ = ("codec", "command", "scopes", "steps", "stopping")
    command: ActivityScheduled | ChildStarted
    codec: Serializer
    scopes: tuple[object, ...]
    steps: "Steps"
    stopping: bool

    def __hash__(self) -> int:
        return self.command.step

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        if self.steps.closing and isinstance(self.command, ChildStarted):
            return super().cancel(msg)  # Its `on_parent_close` decides what becomes of it.
        return self.steps.stop(self) or super().cancel(msg)


class Steps:
    holding = False
    """Set while the run's own cancel is being delivered."""
    closing = False
    """Set while the tasks that outlived the body are being cancelled."""

    def __init__(self, loop: Loop, journal: Journal, matcher: CallMatcher) -> None:
        self._loop = loop
        self._journal = journal
        self._matcher = matcher
        self.open: dict[int, Step] = {}
        self.held: dict[int, Step] = {}
        """Steps that the run's cancel reached. They all raise it once the last has stopped."""
        self._stopped = 0
        self._in_scope: dict[object, dict[int, Step]] = {}
        self._settling: dict[int, list[Future]] = {}

    def clear(self) -> None:
        """Let go of every step, each of which points back here."""
        vars(self).clear()

    def _open(self, command: ActivityScheduled | ChildStarted, codec: Serializer) -> Step:
        if len(self.open) >= PENDING_STEPS and not self._journal.replaying:
            raise self._journal.fail(
                LimitError(
                    f"The run has {PENDING_STEPS:,} activities and children open, which is the "
                    "limit. Start them in batches, or under an asyncio.Semaphore."
                )
            )
        step = self.open[command.step] = Step(loop=self._loop)
        self._loop.note_wait()
        step.command, step.codec, step.steps, step.stopping = command, codec, self, False
        step.scopes = SCOPES.get()
        for scope in step.scopes:
            self._in_scope.setdefault(scope, {})[command.step] = step
        return step

    def schedule(
        self, activity: Activity[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Step:
        journal, signature, name = self._journal, activity.signature, activity.name
        number = journal.next_step("An activity")
        call = Call(name, signature, args, keywords, activity.volatile)
        if journal.replaying:
            command = journal.match(ActivityScheduled, number, name)
            if keywords or command.keywords or not encodes_as(args, command.args):
                self._matcher.check_call(command, call)
        else:
            positional, named = self._encode(number, call)
            command = ActivityScheduled(
                number,
                name,
                positional,
                named,
                activity.queue,
                activity.policy,
                origin=self._matcher.origin(),
            )
            journal.events.append(command)
        return self._open(command, signature.result)

    def _encode(self, number: int, call: Call) -> Encoded:
        try:
            encoded = call.encode()
        except PayloadError as error:
            # Code that caught this error would not replay, since history has no step for it.
            raise self._journal.fail(error) from None
        if self._matcher.has_differences:
            self._matcher.check_new(number, call, encoded)
        return encoded

    def start_child(self, call: ChildCall, parent: WorkflowStarted) -> Step:
        journal, signature = self._journal, call.signature
        number = journal.next_step("A child workflow")
        arguments = Call(call.name, signature, call.args, {}, call.volatile)
        if journal.replaying:
            command = journal.match(ChildStarted, number, call.name)
            if not encodes_as(call.args, command.args):
                self._matcher.check_call(command, arguments)
        else:
            args, _ = self._encode(number, arguments)
            seed = f"{parent.run_id}-{number}"
            command = ChildStarted(
                step=number,
                name=call.name,
                args=args,
                workflow_id=call.id or f"{call.name}-{seed}"[-NAME_LENGTH:],
                run_id=ordered_id(self._loop.now, hashlib.sha256(seed.encode()).digest()),
                queue=call.queue or parent.queue,
                on_parent_close=call.on_parent_close,
                timeout=call.timeout,
                origin=self._matcher.origin(),
            )
            journal.events.append(command)
        return self._open(command, UNTYPED if signature is None else signature.result)

    def stop(self, step: Step) -> bool:
        """Ask a step to stop. True if whoever awaits it must wait until it has."""
        if self._loop.refuses_caller():
            return False
        command = step.command
        if not step.stopping:
            self._journal.writable("Cancelling a step")
            step.stopping = True
            if isinstance(command, ChildStarted):
                self._journal.issue(ChildCancelRequested(command.step, command.run_id))
            else:
                self._journal.issue(ActivityCancelRequested(command.step))
            if self.holding:
                # Clean-up comes next, and must not overtake the work that it undoes.
                self.held[command.step] = step
        return command.step in self.held

    def vet(self, outcome: ActivityCompleted) -> Outcome:
        """A result from outside that does not fit fails the step, where it would block for good."""
        if not self._journal.replaying:
            try:
                self.open[outcome.step].codec.decode(outcome.result)
            except PayloadError as error:
                failure = Failure("PayloadError", str(error), outcome.result, retryable=False)
                return ActivityFailed(outcome.step, failure, outcome.attempt)
        return outcome

    def resolve(self, outcome: Outcome) -> None:
        step = self.open.pop(outcome.step)
        if step.scopes:
            self._leave_scopes(step)
        if outcome.step in self.held:
            self._stopped += 1
            if self._stopped == len(self.held):
                held, self.held, self._stopped = self.held, {}, 0
                for stopped in held.values():
                    Future.cancel(stopped)
            return
        if step.done():
            return
        command = step.command
        if type(outcome) is ActivityCompleted:  # Nearly always, and `match` is slow.
            step.set_result(step.codec.decode(outcome.result))
            return
        match outcome:
            case ChildClosed(outcome=WorkflowCompleted(result=result)):
                step.set_result(step.codec.decode(result))
            case ActivityFailed():
                step.set_exception(_activity_error(command.name, outcome.failure, outcome.attempt))
            case ActivityCancelled():
                step.set_exception(_activity_error(command.name, Failure("CancelledError", ""), 1))
            case ChildClosed(outcome=closing):
                assert isinstance(command, ChildStarted)
                error = ChildError(
                    f"Child {command.workflow_id} {explain(closing)}", failure_in(closing)
                )
                error.id, error.status = command.workflow_id, status_after(closing)
                step.set_exception(error)

    def _leave_scopes(self, step: Step) -> None:
        number = step.command.step
        for scope in step.scopes:
            del self._in_scope[scope][number]
            if not self._in_scope[scope]:
                del self._in_scope[scope]
        for waiter in self._settling.pop(number, ()):
            # As a condition, it wakes last: whoever awaited the step may first start another.
            self._loop.conditions[id(waiter)] = waiter, lambda: True

    async def settle(self, scope: object) -> None:
        while inside := list(self._in_scope.get(scope, {}).values()):
            for step in inside:
                # An activity ends by itself, and may be shielded. A child might wait for months.
                if isinstance(step.command, ChildStarted) and not self.stop(step):
                    Future.cancel(step)
            for step in inside:
                if step.command.step in self.open:
                    waiter = self._loop.create_future()
                    self._settling.setdefault(step.command.step, []).append(waiter)
                    await waiter


def _activity_error(name: str, failure: Failure, attempts: int) -> ActivityError:
    tries = f" after {attempts} attempts" if attempts > 1 else ""
    error = ActivityError(f"Activity {name} failed{tries}: {failure}", failure)
    error.activity, error.attempts = name, attempts
    return error
