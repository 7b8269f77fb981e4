"""The state of one run in memory: its identity, its clock, and the mode of the current turn."""

import asyncio
import re
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from driftway.definition import Definition
from driftway.model.errors import DefinitionError, DriftwayError, LimitError
from driftway.model.events import (
    SCHEDULING,
    Ending,
    Event,
    Message,
    MessageRejected,
    Reply,
    SchedulingRaised,
    SignalReceived,
    UpdateReceived,
    WorkflowReset,
    WorkflowStarted,
    WorkflowUpgraded,
)
from driftway.model.limits import MIB, UNSTORED_ITEM_BYTES
from driftway.model.payloads.signatures import Signature
from driftway.model.payloads.unknown_fields import Path, without_fields
from driftway.model.status import Block
from driftway.model.stream_items import encode_item
from driftway.replay.blocks import block_for
from driftway.replay.versions import Deployment, Versions

E = TypeVar("E", bound=BaseException)
R = TypeVar("R")
C = TypeVar("C", bound=WorkflowStarted | SignalReceived | UpdateReceived)

_has_object = re.compile(rb"\{").search

ResultListener = Callable[[Ending | Reply], None]


class Skipped(Struct, frozen=True):
    """Input that a live turn went without, because this build does not know it."""

    reason: str
    worth_waiting: bool
    """Whether some build is known to accept it, so that the run should wait for that build."""
    only_fields: bool = False
    """Whether the start or message was read, and only some of its fields were not."""


class ExecutionState:
    """The facts about a run that every part of its execution reads, and the current turn's output.

    `Execution` creates it and begins each turn on it. A turn is live or replayed. In either, the
    code may be in a read-only section, and any part may block the run with `fail`.
    """

    started: WorkflowStarted
    started_at: float

    def __init__(self, definition: Definition, deployment: Deployment) -> None:
        self.definition = definition
        self._field_finder = definition.field_finder  # Making it reads files, so do it now.
        self.deployment = deployment
        self.instance: Any = None
        """The object of the workflow class."""
        self.main: asyncio.Task[Any] | None = None
        """The task that runs `handle`."""
        self.now = 0.0
        self.steps = 0
        """Activities, timers, children and side effects so far."""
        self.messages = 0
        self.history_is_large = False
        """Signals and updates handled so far."""
        self.set_aside: dict[str, SignalReceived] | None = None
        """Signals that no build has accepted yet, by id, oldest first."""
        self.scheduling = 0
        """The version of the scheduling rules that the run follows. 0 until it starts."""
        self.versions: Versions | None = None

        self.replaying = False
        self.events: list[Event] = []
        """The events of the latest live turn."""
        self.replies: list[Reply] = []
        """The replies to updates in the latest live turn."""
        self.emitted: list[bytes] | None = None
        """The stream items of the latest live turn."""
        self.emitted_bytes = 0
        self.skipped: list[Skipped] | None = None
        """The input that the latest live turn went without."""
        self.on_replayed_result: ResultListener | None = None
        self.read_only: str | None = None
        """Describes the running code if it may only read, as in "a query handler"."""
        self.querying = False
        self.decoding_message = False
        self.draws = ""
        """The current turn's record of random draws. See `draws.py`."""
        self.library_random: dict[str, tuple[str, Random]] = {}
        """The seeds and generators of `guards.randomness`, by stream."""

        self.halted = False
        """Whether the run is blocked or is being discarded. Calls then have no effect."""
        self.block: Block | None = None
        self.error: BaseException | None = None
        """The cause of `block`."""

    @property
    def live(self) -> bool:
        """Whether what the code does now is new, and will be committed."""
        return not (self.replaying or self.halted)

    def begin_live_turn(self) -> None:
        self.replaying, self.events, self.replies, self.skipped = False, [], [], None
        self.draws, self.emitted = "", None

    def begin_replay(self, on_result: ResultListener | None) -> None:
        self.replaying, self.on_replayed_result = True, on_result

    def record(self, event: Event) -> None:
        """Add an event to a live turn. A replayed turn has it already."""
        if not self.replaying:
            self.events.append(event)

    def note_skipped(self, skipped: Skipped) -> None:
        self.skipped = self.skipped or []
        self.skipped.append(skipped)

    def with_ignored_fields(self, event: C) -> C:
        """Return a new start or message, marked with the fields that this build does not know."""
        ignored: tuple[Path, ...] = ()
        if _has_object(event.args):
            contract = self.definition.contract
            if isinstance(event, WorkflowStarted):
                function = contract.body
            else:
                handlers = contract.signals if type(event) is SignalReceived else contract.updates
                function = handlers[event.name]
            assert function is not None
            ignored = self._field_finder.find(function.positional_shapes(), event.args)
        return event if ignored == event.ignored else replace(event, ignored=ignored)

    def note_ignored_fields(self, signature: Signature, ignored: Sequence[Path]) -> None:
        names = ", ".join(sorted({repr(path[-1]) for path in ignored}))
        reason = (
            f"The arguments of {signature.name} have fields that its classes lack: {names:.500}."
        )
        self.note_skipped(Skipped(reason, worth_waiting=False, only_fields=True))

    def set_signal_aside(self, rejected: MessageRejected) -> None:
        self.set_aside = self.set_aside or {}
        self.set_aside[rejected.id] = SignalReceived(rejected.id, rejected.name, rejected.args)

    def record_message(self, message: Message) -> None:
        """Record a message that the run has taken."""
        if type(message) is SignalReceived:
            if self.set_aside:
                self.set_aside.pop(message.id, None)
            if message.checked:
                message = replace(message, checked=False)
        self.record(message)

    def start(self, started: WorkflowStarted) -> None:
        self.set_scheduling(max(started.scheduling, self.scheduling))
        self.started, self.started_at = started, self.now
        self.record(started)

    def apply_operator_change(self, event: WorkflowUpgraded | WorkflowReset) -> None:
        self.started = replace(self.started, compatibility=event.compatibility)
        if isinstance(event, WorkflowReset):
            # Random values and children's ids must differ from those of the replaced run.
            self.started = replace(self.started, run_id=event.run_id)

    def fail(self, error: E) -> E:
        """Block the run, and return the error. Catching the error does not unblock the run."""
        if not self.halted:
            self.halted = True
            self.error = error
            self.block = block_for(error, self.definition, self.main and self.main.get_coro())
        return error

    def call_read_only(self, description: str, fn: Callable[..., R], *args: Any) -> R:
        """Call code that replay may skip or repeat, and that therefore must issue no command."""
        outer, self.read_only = self.read_only, description
        try:
            return fn(*args)
        finally:
            self.read_only = outer

    def decode_message(
        self, signature: Signature, message: SignalReceived | UpdateReceived
    ) -> list[Any]:
        """Decode a message's arguments, giving their default factories a separate random stream.

        Replay repeats neither the decoding for a validator nor that of a refused message, so the
        stream starts afresh each time.
        """
        self.decoding_message = True
        try:
            return signature.decode(without_fields(message.args, message.ignored))
        finally:
            self.decoding_message = False
            self.library_random.pop("message", None)

    def emit(self, value: object) -> None:
        """Add an item to a live turn. Replay skips this, so the code must see no effect of it."""
        self.require_writable("emit()")
        if not self.live:
            return
        if self.emitted is None:
            self.emitted, self.emitted_bytes = [], 0
        self.decoding_message = True  # Encoding a model reads it back, which may draw numbers.
        try:
            item = self.call_read_only("a value's serializer", encode_item, value)
            self.emitted_bytes += len(item)
            if self.emitted_bytes > UNSTORED_ITEM_BYTES:
                raise LimitError(
                    f"One turn emitted over {UNSTORED_ITEM_BYTES // MIB} MiB, which is the limit. "
                    "Emit less between two steps, or emit from an activity."
                )
        except DriftwayError as error:
            raise self.fail(error) from None
        finally:
            self.decoding_message = False
            self.library_random.pop("message", None)
        self.emitted.append(item)

    def require_writable(self, call: str) -> None:
        if self.read_only is not None:
            raise RuntimeError(f"{call} cannot be used in {self.read_only}, which may only read.")

    def next_step(self, call: str) -> int:
        """Return the number of a new step. `call` names it in an error."""
        if self.read_only is not None:
            self.require_writable(call)
        self.steps += 1
        return self.steps

    def watch_steps(self, on_step: Callable[[int], None]) -> None:
        """Have `on_step` called with each new step's number. Other runs pay nothing for this."""
        plain = self.next_step

        def watched(call: str) -> int:
            on_step(step := plain(call))
            return step

        self.next_step = watched  # type: ignore[method-assign]

    def set_scheduling(self, scheduling: int) -> None:
        if scheduling > SCHEDULING:
            raise DefinitionError("A newer release of Driftway wrote this run. Upgrade the worker.")
        self.scheduling = scheduling

    def uses_scheduling(self, scheduling: int) -> bool:
        """Whether the run follows these scheduling rules. Call it wherever older rules differ.

        An older run moves to the new rules in the first live turn that calls this. Until that call
        the turn was the same under both, so replay can apply the new rules to the whole turn.
        """
        if self.querying and not self.replaying:
            return True
        if self.scheduling < scheduling and self.live:
            self.scheduling = scheduling
            self.record(SchedulingRaised(scheduling))
        return self.scheduling >= scheduling

    def ensure_versions(self) -> Versions:
        if self.versions is None:
            self.versions = Versions(self.definition, self.deployment)
        return self.versions

    def release(self) -> None:
        """Drop the references to the user's objects."""
        self.main = self.instance = self.error = self.on_replayed_result = None
        self.events, self.replies = [], []
