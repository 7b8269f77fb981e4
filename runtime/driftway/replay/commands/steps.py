"""Activities, children and sent messages: steps whose outcomes return as inputs."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from driftway.model.errors import LimitError, PayloadError, UsageError
from driftway.model.events import (
    ActivityCancelled,
    ActivityCancelRequested,
    ActivityCompleted,
    ActivityFailed,
    ActivityScheduled,
    CancelSent,
    ChildCancelRequested,
    ChildClosed,
    ChildStarted,
    Outcome,
    Send,
    SendCompleted,
    SendFailed,
    SignalSent,
    StepCommand,
    WorkflowCompleted,
)
from driftway.model.failures import ActivityError, ChildError, Failure, SendError, SendStatus
from driftway.model.ids import ordered_id
from driftway.model.limits import NAME_LENGTH, PENDING_STEPS, UNREAD_MESSAGES
from driftway.model.names import check_name
from driftway.model.payloads.serializer import UNTYPED, Serializer, encodes_as
from driftway.model.status import explain, failure_in, status_after
from driftway.replay.commands.arguments import Call, Encoded
from driftway.replay.commands.journal import Journal
from driftway.replay.commands.matching import CallMatcher
from driftway.replay.loop.event_loop import Future, Loop
from driftway.replay.state import ExecutionState
from driftway.workflow.runtime import SCOPES, ChildCall, Schedulable, SignalCall, Target


class _Undecoded(Serializer):
    def decode(self, data: Any, *, remember: bool = False) -> Any:
        return data


_UNDECODED = _Undecoded(Any, "A result")


class Step(Future):
    """The future that workflow code awaits for an activity, a child or a sent message.

    Only `Steps` creates one, and it sets the fields: a Python `__init__` would slow every step.
    """

    __slots__ = ("cancel_requested", "command", "owner", "scopes", "serializer")
    command: StepCommand
    serializer: Serializer
    """Decodes the result."""
    scopes: tuple[object, ...]
    """The sagas that the step was started in."""
    owner: "Steps"
    cancel_requested: bool

    def __hash__(self) -> int:
        return self.command.step

    def cancel(self, msg: Any = None) -> bool:
        return not self.done() and (self.owner.request_cancel(self) or super().cancel(msg))


class Steps:
    """Owns one run's open activities, children and sent messages.

    `WorkflowRuntime` starts them for the code, and `Execution` resolves them with their outcomes.
    """

    def __init__(
        self, state: ExecutionState, loop: Loop, journal: Journal, matcher: CallMatcher
    ) -> None:
        self._state = state
        self._loop = loop
        self._journal = journal
        self._matcher = matcher
        self.open: dict[int, Step] = {}
        self.stopping_with_run: dict[int, Step] = {}
        """Steps that the run's cancellation reached. They raise it once all have ended."""
        self._stopped = 0
        """How many of those have ended."""
        self._leave_children_open = False
        self._in_scope: dict[object, dict[int, Step]] = {}
        self._scope_waiters: dict[int, list[Future]] = {}

    def release(self) -> None:
        """Drop every step, because each refers back to this object."""
        self.open, self.stopping_with_run, self._in_scope, self._scope_waiters = {}, {}, {}, {}

    @contextmanager
    def leaving_children_open(self) -> Iterator[None]:
        """Do not pass cancels on to children, whose `on_parent_close` policy applies instead."""
        self._leave_children_open = True
        try:
            yield
        finally:
            self._leave_children_open = False

    def _open(self, command: StepCommand, serializer: Serializer) -> Step:
        if len(self.open) >= PENDING_STEPS and not self._state.replaying:
            raise self._state.fail(
                LimitError(
                    f"The run has {PENDING_STEPS:,} activities and children open, which is the "
                    "limit. Start them in batches, or under an asyncio.Semaphore."
                )
            )
        step = self.open[command.step] = Step(loop=self._loop)
        self._loop.note_wait()
        step.command, step.serializer, step.owner, step.cancel_requested = (
            command,
            serializer,
            self,
            False,
        )
        step.scopes = scopes = SCOPES.get()
        for scope in scopes:
            self._in_scope.setdefault(scope, {})[command.step] = step
        return step

    def schedule(
        self,
        activity: Schedulable,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        undo: bool = False,
    ) -> Step:
        state, signature, name = self._state, activity.signature, activity.name
        number = state.next_step("An activity")
        if state.replaying:
            command = self._journal.match(ActivityScheduled, number, name, activity.aliases)
            if keywords or command.keywords or not encodes_as(args, command.args):
                call = Call(name, signature, args, keywords, activity.volatile)
                self._matcher.check_call(command, call)
        else:
            if (error := activity.instance_error()) is not None:
                raise state.fail(error)
            call = Call(name, signature, args, keywords, activity.volatile)
            positional, named = self._encode(number, call)
            command = ActivityScheduled(
                number,
                name,
                positional,
                named,
                activity.queue,
                activity.policy,
                origin=self._matcher.origin(),
                stub=activity.stub,
                undo=undo,
            )
            state.events.append(command)
        return self._open(command, signature.result)

    def open_undecoded(self, command: ActivityScheduled) -> Step:
        """Open a step that is already recorded, and whose future gets the result as JSON."""
        return self._open(command, _UNDECODED)

    def _encode(self, number: int, call: Call) -> Encoded:
        try:
            encoded = call.encode()
        except PayloadError as error:
            # Code that caught this error would not replay, since history has no step for it.
            raise self._state.fail(error) from None
        if self._matcher.by_recorded:
            self._matcher.check_new(number, call, encoded)
        return encoded

    def start_child(self, call: ChildCall, undo: bool) -> Step:
        state, signature, parent = self._state, call.signature, self._state.started
        number = state.next_step("A child workflow")
        arguments = Call(call.name, signature, call.args, {}, call.volatile)
        if state.replaying:
            command = self._journal.match(ChildStarted, number, call.name)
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
                run_id=ordered_id(state.now, hashlib.sha256(seed.encode()).digest()),
                queue=call.queue or parent.queue,
                on_parent_close=call.on_parent_close,
                timeout=call.timeout,
                origin=self._matcher.origin(),
                given=call.given,
                undo=undo,
                priority=call.priority,
            )
            state.events.append(command)
        return self._open(command, UNTYPED if signature is None else signature.result)

    def send_signal(self, target: Target, call: SignalCall) -> Step:
        state, (workflow_id, run_id) = self._state, _address_of(target)
        number = state.next_step("signal_run()")
        arguments = Call(call.name, call.signature, call.args, {}, frozenset())
        if state.replaying:
            command = self._journal.match(SignalSent, number, call.name)
            if command.workflow_id != workflow_id:
                self._matcher.check_target(command, workflow_id)
            if not encodes_as(call.args, command.args):
                self._matcher.check_call(command, arguments)
        else:
            args, _ = self._encode(number, arguments)
            checked, origin = call.signature is not None, self._matcher.origin()
            command = SignalSent(number, call.name, args, workflow_id, run_id, checked, origin)
            state.events.append(command)
        return self._open(command, UNTYPED)

    def send_cancel(self, target: Target, reason: str) -> Step:
        state, (workflow_id, run_id) = self._state, _address_of(target)
        number = state.next_step("cancel_run()")
        if state.replaying:
            command = self._journal.match(CancelSent, number)
            if command.workflow_id != workflow_id:
                self._matcher.check_target(command, workflow_id)
        else:
            command = CancelSent(number, reason, workflow_id, run_id, self._matcher.origin())
            state.events.append(command)
        return self._open(command, UNTYPED)

    def request_cancel(self, step: Step) -> bool:
        """Ask a step to stop. Return True if its future must stay pending until it has stopped."""
        command = step.command
        if isinstance(command, Send):
            return False  # It commits with its turn, so there is nothing to stop.
        if self._leave_children_open and isinstance(command, ChildStarted):
            return False
        return self._issue_cancel(step)

    def _issue_cancel(self, step: Step) -> bool:
        if self._loop.ignores_caller():
            return False
        command = step.command
        if not step.cancel_requested:
            self._state.require_writable("Cancelling a step")
            step.cancel_requested = True
            if isinstance(command, ChildStarted):
                self._journal.issue(ChildCancelRequested(command.step, command.run_id))
            else:
                self._journal.issue(ActivityCancelRequested(command.step))
            if self._loop.cancelling_run:
                # Clean-up comes next, and must not overtake the work that it undoes.
                self.stopping_with_run[command.step] = step
        return command.step in self.stopping_with_run

    def resolve(self, outcome: Outcome) -> None:
        step = self.open.pop(outcome.step)
        if step.scopes:
            self._leave_scopes(step)
        if outcome.step in self.stopping_with_run:
            self._stopped += 1
            if self._stopped == len(self.stopping_with_run):
                steps, self.stopping_with_run, self._stopped = self.stopping_with_run, {}, 0
                for stopped in steps.values():
                    Future.cancel(stopped)
            return
        if step.done():
            return
        command = step.command
        if type(outcome) is ActivityCompleted:  # The usual case, and `match` is slow.
            step.set_result(step.serializer.decode(outcome.result))
            return
        match outcome:
            case ChildClosed(outcome=WorkflowCompleted(result=result)):
                step.set_result(step.serializer.decode(result))
            case SendCompleted():
                step.set_result(None)
            case SendFailed():
                assert isinstance(command, Send)
                step.set_exception(_send_error(command, outcome.status))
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
        for waiter in self._scope_waiters.pop(number, ()):
            # A condition wakes last, so the code that awaited the step can start another first.
            self._loop.add_condition(waiter, lambda: True)

    async def wait_for_scope(self, scope: object) -> None:
        """Cancel the children that a saga started, and wait until all its steps have ended."""
        while inside := list(self._in_scope.get(scope, {}).values()):
            for step in inside:
                # An activity ends by itself, and may be shielded. A child might wait for months.
                if isinstance(step.command, ChildStarted) and not self._issue_cancel(step):
                    Future.cancel(step)
            for step in inside:
                if step.command.step in self.open:
                    waiter = self._loop.create_future()
                    self._scope_waiters.setdefault(step.command.step, []).append(waiter)
                    await waiter


def _address_of(target: Target) -> tuple[str, str | None]:
    """Return a workflow id, and a run id if the target is a child."""
    if isinstance(target, str):
        return check_name(target, "workflow id"), None
    if isinstance(target, Step) and isinstance(target.command, ChildStarted):
        return target.command.workflow_id, target.command.run_id
    raise UsageError(
        f"A message cannot be sent to a {type(target).__name__}. Give a workflow id, or the "
        "future that child() returned, without awaiting it."
    )


def _send_error(command: Send, status: SendStatus) -> SendError:
    what = f"The signal {command.name!r}" if isinstance(command, SignalSent) else "The cancel"
    cause = {
        "missing": "no run has that id" if command.run_id is None else "that child does not exist",
        "closed": "that run has closed",
        "full": f"that run has {UNREAD_MESSAGES:,} unread messages, which is the limit",
    }[status]
    error = SendError(f"{what} was not sent to {command.workflow_id!r}: {cause}.")
    error.id, error.status = command.workflow_id, status
    return error


def _activity_error(name: str, failure: Failure, attempts: int) -> ActivityError:
    tries = f" after {attempts} attempts" if attempts > 1 else ""
    error = ActivityError(f"Activity {name} failed{tries}: {failure}", failure)
    error.activity, error.attempts = name, attempts
    return error
