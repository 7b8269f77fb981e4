"""The events of a run's history. Their names, fields and defaults are a stored format."""

from typing import Any, ClassVar, Final, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import asdict

from driftway.model.attributes import Value
from driftway.model.changes import ChangeKind
from driftway.model.failures import Failure, SendStatus
from driftway.model.payloads.signatures import NO_KEYWORDS
from driftway.model.payloads.unknown_fields import Path
from driftway.model.retry import DEFAULT_POLICY, ActivityPolicy

SCHEDULING: Final = 2
"""The version of the rules that order the work within a turn. Each run records its version."""

TASK_FINGERPRINT: Final = "task"
"""The fingerprint of every plain task, since none has workflow code."""

ParentClose = Literal["cancel", "terminate", "abandon"]
TimerPurpose = Literal["timer", "timeout", "condition"]
"""A sleep, the timeout of a wait, or the timeout of `wait_condition`. Only readers use it."""
GivenAs = Literal["code", "name", "stub"]
"""What the caller holds of an activity or a child. It helps to tell which service runs it."""


class TaskCall(Struct, frozen=True, omit_defaults=True):
    """Marks a run as a plain task, and holds its call apart from the positional arguments."""

    keywords: Raw = NO_KEYWORDS
    policy: dict[str, Any] | None = None
    """The fields of `ActivityPolicy` that the caller changed. The worker's code gives the rest."""
    by_name: bool = False
    """The caller gave only a name. The run is a plain task only if no workflow has that name."""

    def applied_to(self, declared: ActivityPolicy) -> ActivityPolicy:
        if not self.policy:
            return declared
        return msgspec.convert(asdict(declared) | self.policy, ActivityPolicy)


class _Event(Struct, tag=True, tag_field="type", frozen=True, omit_defaults=True, gc=False):
    pass


# Inputs: the events that wake workflow code.


class _Input(_Event, frozen=True, kw_only=True):
    draws: str = ""
    """On a turn's first input: where the turn drew random values. Only release checks read it."""


class WorkflowStarted(_Input, frozen=True):
    workflow_id: str
    run_id: str
    workflow_type: str
    queue: str
    args: Raw
    compatibility: str | None
    workflow_definition_fingerprint: str | None
    scheduling: int
    parent_id: str | None = None
    headers: dict[str, str] | None = None
    attributes: dict[str, Value] | None = None
    """The search attributes that the run was started with, or has inherited."""
    ignored: tuple[Path, ...] = ()
    """The fields in `args` that the build which read them did not know. Replay leaves them out."""
    task: TaskCall | None = None


class SignalReceived(_Input, frozen=True):
    id: str
    name: str
    args: Raw
    checked: bool = False
    """The sender knew of a build that accepts it. Set only until a turn has read the signal."""
    ignored: tuple[Path, ...] = ()


class UpdateReceived(_Input, frozen=True):
    id: str
    name: str
    args: Raw
    ignored: tuple[Path, ...] = ()


class CancelRequested(_Input, frozen=True):
    reason: str = ""


class ActivityCompleted(_Input, frozen=True):
    step: int
    result: Raw
    attempt: int = 1
    outside: bool = False
    """True for an async completion, whose sender could not check the result's type."""


class ActivityFailed(_Input, frozen=True):
    step: int
    failure: Failure
    attempt: int = 1


class ActivityCancelled(_Input, frozen=True):
    step: int


class TimerFired(_Input, frozen=True):
    step: int


class InboxPageRead(_Input, frozen=True):
    """The turn read one page of an inbox that the run must empty, and that one turn cannot hold.

    Until the `last` page, messages go to their handlers but wake no other code, and the run stays
    open. So the code sees all the messages at once, as it would in a single turn.
    """

    last: bool = False


class HistoryGrewLarge(_Input, frozen=True):
    """The run's payloads add up to so much that `history_is_long` is true from here on.

    Their size depends on how they were stored, so replay cannot work this out for itself.
    """


class ChildClosed(_Input, frozen=True):
    step: int
    outcome: "Closing"


class SendCompleted(_Input, frozen=True):
    """A signal or a cancel that this run sent is in the other run's inbox."""

    step: int


class SendFailed(_Input, frozen=True):
    step: int
    status: SendStatus


# Commands: what workflow code asks for. Replay checks that the code issues them again.


class ActivityScheduled(_Event, frozen=True):
    step: int
    name: str
    args: Raw
    keywords: Raw = NO_KEYWORDS
    queue: str | None = None
    """None for the run's own queue."""
    policy: ActivityPolicy = DEFAULT_POLICY
    headers: dict[str, str] | None = None
    """The run's headers. Set only in a task: history stores them once, in `WorkflowStarted`."""
    origin: str = ""
    """Digests of the build and of the statement that made the call. Only replay reads them."""
    stub: bool = False
    undo: bool = False
    """Whether a saga scheduled it to undo an earlier step."""

    @property
    def given(self) -> GivenAs:
        return "stub" if self.stub else "code"


class ActivityCancelRequested(_Event, frozen=True):
    step: int


class TimerStarted(_Event, frozen=True):
    step: int
    seconds: float
    origin: str = ""
    purpose: TimerPurpose = "timer"


class TimerCancelled(_Event, frozen=True):
    step: int


class ChildStarted(_Event, frozen=True):
    step: int
    name: str
    args: Raw
    workflow_id: str
    run_id: str
    queue: str
    on_parent_close: ParentClose
    timeout: float | None = None
    origin: str = ""
    given: GivenAs = "code"
    undo: bool = False
    priority: int | None = None
    """None for the parent's priority."""


class ChildCancelRequested(_Event, frozen=True):
    step: int
    run_id: str


class SignalSent(_Event, frozen=True):
    step: int
    name: str
    args: Raw
    workflow_id: str
    run_id: str | None = None
    """Set for a child. Otherwise the signal goes to whichever run has the workflow id."""
    checked: bool = False
    """The sender holds the signal's handler. See `SignalReceived.checked`."""
    origin: str = ""


class CancelSent(_Event, frozen=True):
    name: ClassVar[str] = "cancel"

    step: int
    reason: str
    workflow_id: str
    run_id: str | None = None
    origin: str = ""


class SideEffectRecorded(_Event, frozen=True):
    step: int
    result: Raw
    result_type: str | None = None
    """The standard type of a result that had no annotation, such as `datetime`."""
    origin: str = ""


class WorkflowCompleted(_Event, frozen=True):
    result: Raw
    undo_failures: tuple[Failure, ...] = ()


class WorkflowFailed(_Event, frozen=True):
    failure: Failure
    undo_failures: tuple[Failure, ...] = ()


class WorkflowCancelled(_Event, frozen=True):
    reason: str = ""
    undo_failures: tuple[Failure, ...] = ()


class WorkflowContinuedAsNew(_Event, frozen=True):
    args: Raw
    undo_failures: tuple[Failure, ...] = ()


# Records: kept for readers, for versioning and for replay. They have no step number.


class VersionMarkerRecorded(_Event, frozen=True):
    change_id: str
    version: int
    min_supported: int
    max_supported: int
    kind: ChangeKind


class AttributesSet(_Event, frozen=True):
    attributes: dict[str, Value | None]
    """The attributes that changed. None removes an attribute."""


class GeneratorClosed(_Event, frozen=True):
    """An async generator that the code had left unfinished began its cleanup."""

    name: str
    number: int
    """Identifies the generator: it was the nth with this name that the run iterated."""
    pause: int
    """When it was closed: at the nth point in this turn at which every task was waiting."""


class SchedulingRaised(_Event, frozen=True):
    """A run that began on older scheduling rules follows this version from this turn on."""

    scheduling: int


class MessageRejected(_Event, frozen=True):
    """The run went on without a message that no live build accepted."""

    kind: Literal["signal", "update"]
    id: str
    name: str
    args: Raw
    reason: str
    set_aside: bool = False
    """The signal is still to be delivered, by the first build that accepts it."""
    withdrawn: bool = False
    """An operator has ended that wait, for a signal that an earlier turn set aside."""


class UpdateCompleted(_Event, frozen=True):
    id: str
    result: Raw


class UpdateFailed(_Event, frozen=True):
    id: str
    failure: Failure


class UpdateRefused(_Event, frozen=True):
    """A validator refused an update. This is only a reply, and is never stored in history."""

    id: str
    failure: Failure


# Events of the turns that an operator adds, in which no workflow code runs.


class WorkflowUpgraded(_Event, frozen=True):
    previous: str
    compatibility: str
    operator: str


class FinishedStep(Struct, frozen=True):
    call: str
    """A digest of the call, and of the statements that made it."""
    outcome: "Outcome"


class WorkflowReset(_Event, frozen=True):
    """The turns before this one were copied from the run `previous_run_id`."""

    run_id: str
    previous_run_id: str
    compatibility: str | None
    reason: str = ""
    finished: tuple[FinishedStep, ...] = ()
    """For a retry: the steps that succeeded in turns that were not copied. None runs again."""


# Events that close a run without running its code.


class WorkflowTerminated(_Event, frozen=True):
    reason: str = ""


class WorkflowTimedOut(_Event, frozen=True):
    pass


Message = SignalReceived | UpdateReceived | CancelRequested
ActivityOutcome = ActivityCompleted | ActivityFailed | ActivityCancelled
Send = SignalSent | CancelSent
SendOutcome = SendCompleted | SendFailed
Outcome = ActivityOutcome | ChildClosed | SendOutcome
StepCommand = ActivityScheduled | ChildStarted | Send
"""A command whose step stays open until its `Outcome` arrives."""
Delivery = Message | Outcome
"""An entry in a run's inbox."""
Input = WorkflowStarted | Delivery | TimerFired | InboxPageRead | HistoryGrewLarge
Ending = WorkflowCompleted | WorkflowFailed | WorkflowCancelled | WorkflowContinuedAsNew
"""An event with which workflow code closes its own run."""
Closing = Ending | WorkflowTerminated | WorkflowTimedOut
"""Any event that closes a run."""
Command = (
    ActivityScheduled
    | ActivityCancelRequested
    | TimerStarted
    | TimerCancelled
    | ChildStarted
    | ChildCancelRequested
    | Send
    | SideEffectRecorded
    | Ending
)
Reply = UpdateCompleted | UpdateFailed | UpdateRefused
Event = (
    Input
    | Command
    | Closing
    | VersionMarkerRecorded
    | AttributesSet
    | GeneratorClosed
    | SchedulingRaised
    | MessageRejected
    | UpdateCompleted
    | UpdateFailed
    | WorkflowUpgraded
    | WorkflowReset
)


class Turn(Struct, frozen=True, gc=False):
    """One committed row of history. `at` is its time, in seconds since the epoch."""

    at: float
    events: list[Event]


class Start(Struct, frozen=True, omit_defaults=True, gc=False):
    """The input of a run that has not had its first turn yet."""

    args: Raw
    carried: tuple[Message, ...] = ()
    """Messages that the previous run received after it had decided to continue as new."""
    headers: dict[str, str] | None = None
    attributes: dict[str, Value] | None = None
    task: TaskCall | None = None

    def task_for(self, is_activity: bool) -> TaskCall | None:
        """Return `WorkflowStarted.task`, given whether the run's type names an activity."""
        return None if self.task is None or (self.task.by_name and not is_activity) else self.task


_encode = msgspec.json.Encoder().encode


def to_text(value: object) -> str:
    """Return an event, or a list of events, as the JSON text that is stored."""
    return _encode(value).decode()


decode_events = msgspec.json.Decoder(list[Event]).decode
decode_delivery = msgspec.json.Decoder(Delivery).decode
decode_closing = msgspec.json.Decoder(Closing).decode
decode_reply = msgspec.json.Decoder(Reply).decode
decode_start = msgspec.json.Decoder(Start).decode
decode_scheduled = msgspec.json.Decoder(ActivityScheduled).decode
