"""The inputs that a waiting run could get next: real ones where histories have them, or made up."""

import enum
import types
import typing
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, get_args, get_origin

from msgspec import Raw, Struct

from driftway.definition import Definition
from driftway.model import events as e
from driftway.model.errors import PayloadError
from driftway.model.exports import Export
from driftway.model.failures import Failure, SendStatus
from driftway.model.payloads.serializer import Serializer, brief
from driftway.model.payloads.signatures import Signature
from driftway.release.lookahead.places import literals_of
from driftway.release.samples import sample_calls, sample_values
from driftway.replay import Execution, show_call

_REAL_VALUES = 4
_LARGEST_VALUE = 64 * 1024
_RECENT_TURNS = 200
_FAILURE_TYPES = 4
_SHOWN_CHARACTERS = 60
_FAILURE = Failure("ApplicationError", "A made-up failure", retryable=False)

Call = e.ActivityScheduled | e.ChildStarted


class Doubt(enum.IntEnum):
    """How far an input may be from what the run could really get. A path has its inputs' worst."""

    NONE = 0
    """Time, a cancel, a failure, the run's own inbox, or any value of a type such as `bool`."""
    ORDER = 1
    """A message with no doubtful value, which its senders might never send at this point."""
    BORROWED = 2
    """A real value from another call, which may not fit this run's data."""
    MADE_UP = 3
    """A value made from an annotation."""
    UNTYPED = 4
    """A guess, because there is no annotation or it contains `Any`."""


Value = tuple[Raw, Doubt]


class Move(Struct, frozen=True):
    """The inputs of one turn."""

    description: str
    inputs: tuple[e.Input, ...]
    doubt: Doubt = Doubt.NONE
    fires_timer: bool = False


class RealValues:
    """Keeps a few payloads for each activity, child, handler and side effect, from histories."""

    def __init__(self) -> None:
        self._values: dict[Hashable, list[Any]] = {}

    def learn(self, run: Export) -> bool:
        """Take values from a run's recent turns. Return whether any was kept."""
        before = self._count()
        calls: dict[int, Call] = {}
        recent = (event for turn in run.turns[-_RECENT_TURNS:] for event in turn.events)
        for event in (*recent, *run.unread):
            match event:
                case e.ActivityScheduled() | e.ChildStarted():
                    calls[event.step] = event
                case (
                    e.ActivityCompleted(step=step, result=result)
                    | e.ChildClosed(step=step, outcome=e.WorkflowCompleted(result=result))
                ) if step in calls:
                    self._keep((type(calls[step]), calls[step].name), result)
                case e.ActivityFailed() if event.step in calls:
                    kept = self._values.setdefault((Failure, calls[event.step].name), [])
                    if len(kept) < _REAL_VALUES and all(f.type != event.failure.type for f in kept):
                        kept.append(event.failure)
                case e.SignalReceived() | e.UpdateReceived():
                    self._keep((type(event), run.type, event.name), event.args)
                case e.SideEffectRecorded():
                    key = (e.SideEffectRecorded, run.type, _statement(event.origin))
                    self._values.setdefault(key, [event])
        return self._count() > before

    def _count(self) -> int:
        return sum(map(len, self._values.values()))

    def get(self, *key: Hashable) -> list[Any]:
        return self._values.get(key, [])

    def _keep(self, key: Hashable, payload: Raw) -> None:
        kept = self._values.setdefault(key, [])
        if len(kept) < _REAL_VALUES and len(payload) <= _LARGEST_VALUE and payload not in kept:
            kept.append(payload.copy())


def _statement(origin: str) -> str:
    """Return the digest of the statement that took a step. It survives edits elsewhere."""
    return "".join(origin.split(" ")[1:2]).partition(",")[2][:4]


class Inputs:
    """Lists the moves of one workflow's runs for `Explorer`, the least doubtful first."""

    def __init__(self, definition: Definition, real: RealValues) -> None:
        self._definition = definition
        self._real = real
        self.literals = literals_of(definition)
        self._cache: dict[Hashable, list[Value]] = {}

    def first_moves(self, run: Export) -> list[Move]:
        """Return the moves that the run must take before any other: its start and its inbox."""
        if run.turns:
            return [Move("its unread inbox", tuple(run.unread))] if run.unread else []
        starts = [(run.start, Doubt.NONE)] if run.start else []
        if not starts:
            values = self._arguments(self._definition.interface.signature, [])
            starts = [(e.Start(args), doubt) for args, doubt in values]
        return [
            Move(
                f"start {show_call(run.type, (start.args, Raw()))}",
                (self._started(run, start), *start.carried, *run.unread),
                doubt,
            )
            for start, doubt in starts
        ]

    def moves(self, execution: Execution, turn: int) -> list[Move]:
        """Return what could happen next. `turn` makes the ids of messages unique."""
        moves = [*self._outcomes(execution), *self._messages(f"made-up-{turn}")]
        if execution.wake_at is not None:
            moves.append(Move("time passes", (), fires_timer=True))
        if not execution.cancelled:
            moves.append(Move("a cancel", (e.CancelRequested(),)))
        return sorted(moves, key=lambda move: move.doubt)

    def side_effect(self, origin: str, serializer: Serializer) -> tuple[Raw, str | None, Doubt]:
        """Return a side effect's result, and its `result_type`, without running it."""
        key = (e.SideEffectRecorded, self._definition.name, _statement(origin))
        for event in self._real.get(*key):
            if _fits(serializer.decode, event.result):
                return event.result, event.result_type, Doubt.BORROWED
        result, doubt = (*self._results(serializer, []), (Raw(b"null"), Doubt.UNTYPED))[0]
        return result, None, doubt

    def _started(self, run: Export, start: e.Start) -> e.WorkflowStarted:
        definition = self._definition
        return run.first_event(start, definition.fingerprint, definition.activity is not None)

    def _outcomes(self, execution: Execution) -> Iterator[Move]:
        by_name: dict[tuple[type, str], list[Any]] = {}
        for step in execution.open_calls:
            by_name.setdefault((type(step.command), step.command.name), []).append(step)
        for key, steps in by_name.items():
            if isinstance(steps[0].command, e.Send):
                yield from _send_outcomes([step.command for step in steps])
                continue
            name, results = key[1], self._results(steps[0].serializer, self._real.get(*key))
            # Of many parallel calls, the first and the last stand for the rest.
            for step in steps[:1] + steps[1:][-1:]:
                call = step.command
                for result, doubt in results:
                    shown = brief(result, _SHOWN_CHARACTERS)
                    yield Move(f"{name} returns {shown}", (_completed(call, result),), doubt)
                for failure, doubt in self._failures(name):
                    yield Move(
                        f"{name} fails with {failure.type}", (_failed(call, failure),), doubt
                    )
                if step.cancel_requested:
                    yield Move(f"{name} is cancelled", (_cancelled(call),))
            if len(steps) > 2 and results:
                result, doubt = results[0]
                outcomes = tuple(_completed(step.command, result) for step in steps)
                yield Move(f"all {len(steps)} calls of {name} return", outcomes, doubt)

    def _failures(self, name: str) -> Iterator[tuple[Failure, Doubt]]:
        yield _FAILURE, Doubt.NONE
        for failure in self._real.get(Failure, name):
            yield failure, Doubt.BORROWED
        # Code tells failures apart by comparing `error.cause.type` with the name of a class.
        names = (t for t in self.literals if isinstance(t, str) and _looks_like_class(t))
        for kind in sorted(names)[:_FAILURE_TYPES]:
            yield Failure(kind, _FAILURE.message, retryable=False), Doubt.UNTYPED

    def _messages(self, id: str) -> Iterator[Move]:
        for (kind, name), handler in self._definition.interface.handlers.items():
            if kind != "query":
                event = e.SignalReceived if kind == "signal" else e.UpdateReceived
                real = self._real.get(event, self._definition.name, name)
                for args, doubt in self._arguments(handler.signature, real):
                    description = f"{kind} {show_call(name, (args, Raw()))}"
                    yield Move(description, (event(id, name, args),), max(doubt, Doubt.ORDER))

    def _results(self, serializer: Serializer, real: list[Raw]) -> list[Value]:
        made_up = partial(sample_values, serializer, self.literals)
        return self._values(serializer, [serializer.annotation], real, made_up)

    def _arguments(self, signature: Signature, real: list[Raw]) -> list[Value]:
        def made_up() -> list[Raw]:
            return [c.args for c in sample_calls(signature, self.literals) if not c.keywords]

        return self._values(signature, [p.annotation for p in signature.parameters], real, made_up)

    def _values(
        self,
        reader: Serializer | Signature,
        annotations: list[Any],
        real: list[Raw],
        made_up: Callable[[], list[Raw]],
    ) -> list[Value]:
        key = (reader, *map(bytes, real))
        if key not in self._cache:
            doubt = max(map(_doubt_about, annotations), default=Doubt.NONE)
            values = [(v, min(doubt, Doubt.BORROWED)) for v in real if _fits(reader.decode, v)]
            if not (values and doubt is Doubt.UNTYPED):
                values += [(value, doubt) for value in made_up() if value not in real]
            self._cache[key] = values
        return self._cache[key]


def _send_outcomes(sends: list[e.Send]) -> Iterator[Move]:
    first, *rest = (e.SendCompleted(send.step) for send in sends)
    yield Move(f"{sends[0].name} is sent", (first, *rest))
    for status in get_args(SendStatus):
        failed = e.SendFailed(first.step, status)
        yield Move(f"{sends[0].name} is not sent, as its run is {status}", (failed, *rest))


def _looks_like_class(text: str) -> bool:
    return text.isidentifier() and text[0].isupper() and not text.isupper()


def _doubt_about(annotation: Any) -> Doubt:
    """Return the doubt about a value that is made up for this annotation."""
    origin, args = get_origin(annotation), get_args(annotation)
    if annotation in (None, types.NoneType, bool) or origin is Literal:
        return Doubt.NONE
    if isinstance(annotation, enum.EnumType):
        return Doubt.NONE
    if annotation in (Any, object, dict, list, tuple, set):
        return Doubt.UNTYPED
    inner: Iterable[Doubt] = map(_doubt_about, args)
    least = Doubt.NONE if origin in (typing.Union, types.UnionType) else Doubt.MADE_UP
    return max([least, *inner])


def _fits(decode: Callable[[Raw], object], payload: Raw) -> bool:
    try:
        decode(payload)
    except PayloadError:
        return False
    return True


def _completed(call: Call, result: Raw) -> e.Outcome:
    if isinstance(call, e.ChildStarted):
        return e.ChildClosed(call.step, e.WorkflowCompleted(result))
    return e.ActivityCompleted(call.step, result)


def _failed(call: Call, failure: Failure) -> e.Outcome:
    if isinstance(call, e.ChildStarted):
        return e.ChildClosed(call.step, e.WorkflowFailed(failure))
    return e.ActivityFailed(call.step, failure)


def _cancelled(call: Call) -> e.Outcome:
    if isinstance(call, e.ChildStarted):
        return e.ChildClosed(call.step, e.WorkflowCancelled())
    return e.ActivityCancelled(call.step)
