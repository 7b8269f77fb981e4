"""Refuses a start, a message or an activity's result that no stored contract accepts."""

import asyncio
import difflib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.client.errors import SignalRefusedError, UpdateRefusedError
from driftway.model.contracts import Contract, misfit
from driftway.model.envelopes import blobs_of
from driftway.model.errors import DriftwayError, PayloadError
from driftway.model.events import ActivityScheduled, SignalReceived, Start, UpdateReceived
from driftway.model.failures import Failure
from driftway.model.payloads.fitting import Fitter
from driftway.model.payloads.serializer import decode_shown
from driftway.store.database import Database
from driftway.store.writes import contracts
from driftway.store.writes.runs import NewMessage, SendResult, TypeNotChecked

_UNKNOWN_SECONDS = 5.0
"""How long a client goes on believing that a workflow type cannot be checked."""

Call = SignalReceived | UpdateReceived
Write = Callable[[list[NewMessage]], Awaitable[Sequence[SendResult | TypeNotChecked]]]


class Outgoing(Struct, frozen=True, gc=False):
    """A message to send. `by_name` is its event, if the sender gave only the handler's name."""

    new: NewMessage
    by_name: Call | None = None


class KnownBuilds:
    """Owns one client's copy of the contracts. `Connection` passes each message through it.

    A client does not know a run's workflow type. So each message lists the types that accept it,
    and Postgres answers with the run's type if that is not among them. Only then are contracts
    read: once for each type, and again before any refusal, since a new build may have arrived.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._contracts: dict[str, list[Contract]] = {}
        """By workflow type, the newest first."""
        self._unknown_until: dict[str, float] = {}
        """The types that no worker has loaded, or that a live worker serves with no contract."""
        self._reads: dict[str, asyncio.Task[None]] = {}

    async def send(
        self, messages: Sequence[Outgoing], write: Write
    ) -> list[SendResult | DriftwayError]:
        """Write the messages that a build may accept, in order. Return each one's result."""
        results: dict[int, SendResult | DriftwayError] = {}
        pending = {n: self._addressed(message) for n, message in enumerate(messages)}
        while pending:
            answers = dict(zip(pending, await write(list(pending.values())), strict=True))
            for type in {
                each.type for each in answers.values() if isinstance(each, TypeNotChecked)
            }:
                await self._load(type)
            pending = {}
            for n, answer in answers.items():
                message = messages[n]
                if not isinstance(answer, TypeNotChecked):
                    results[n] = answer
                elif message.by_name is None:
                    pending[n] = message.new
                elif error := self._refusal(answer.type, message.by_name):
                    results[n] = error
                else:
                    checked = answer.type in self._contracts
                    pending[n] = self._for_types(message, [answer.type], checked)
        return [results[n] for n in range(len(messages))]

    async def check(self, type: str, call: Call) -> bool:
        """Raise if no build of this type accepts the call. Return False if that is not known."""
        if self._unknown_until.get(type, 0) > time.monotonic():
            return False
        if not _accepts(self._contracts.get(type, ()), call):
            await self._load(type)
            if error := self._refusal(type, call):
                raise error
        return type not in self._unknown_until

    async def check_start(self, type: str, start: Start) -> None:
        """Raise `PayloadError` if the type has known builds, and none takes these arguments."""
        if self._unknown_until.get(type, 0) > time.monotonic():
            return
        args, task = decode_shown(start.args), start.task
        kwargs = decode_shown(task.keywords) if task is not None and task.keywords else {}
        known = self._contracts.get(type)
        if known and _start_misfit(type, known, args, kwargs) is None:
            return
        await self._load_once(type)
        if reason := _start_misfit(type, self._contracts.get(type, ()), args, kwargs):
            raise PayloadError(
                f"No known build of {type} accepts these arguments: {reason}. Nothing was "
                "started. Send arguments that fit, or deploy the build first."
            )

    async def check_result(self, type: str, activity: str, result: Raw) -> None:
        """Raise `PayloadError` if no build of this workflow type can read the activity's result."""
        if _result_misfit(self._contracts.get(type, ()), activity, result, default="") is None:
            return
        await self._load(type)
        if reason := _result_misfit(self._contracts.get(type, ()), activity, result, default=None):
            raise PayloadError(
                f"No known build of {type} can read this result of {activity}: the result{reason}. "
                "Nothing was recorded. Send a result that fits, or deploy the build first."
            )

    async def _load_once(self, type: str) -> None:
        """Let concurrent starts share one read."""
        if (read := self._reads.get(type)) is None:
            read = self._reads[type] = asyncio.create_task(self._load(type))
            read.add_done_callback(lambda _: self._reads.pop(type))
        await asyncio.shield(read)

    async def check_call(self, type: str, call: ActivityScheduled) -> None:
        """Raise `PayloadError` if no build of this workflow type could make the activity call."""
        await self._load(type)
        args = decode_shown(call.args)
        keywords = decode_shown(call.keywords) if call.keywords else {}
        reasons = [
            contract.activities[call.name].misfit(Fitter(contract.types), args, keywords)
            for contract in self._contracts.get(type, ())
            if call.name in contract.activities
        ]
        if reasons and None not in reasons:
            raise PayloadError(
                f"No known build of {call.name} accepts these arguments: {reasons[0]}. "
                "Nothing was changed."
            )

    async def _load(self, type: str) -> None:
        if found := await contracts.of_every_build(self._database, type):
            self._contracts[type] = found
            self._unknown_until.pop(type, None)
        else:
            self._contracts.pop(type, None)
            now = time.monotonic()
            # Callers can name any type, so expired entries must not pile up.
            self._unknown_until = {t: at for t, at in self._unknown_until.items() if at > now}
            self._unknown_until[type] = now + _UNKNOWN_SECONDS

    def _addressed(self, message: Outgoing) -> NewMessage:
        if (call := message.by_name) is None:
            return message.new
        if types := [type for type, known in self._contracts.items() if _accepts(known, call)]:
            return self._for_types(message, types, checked=True)
        now = time.monotonic()
        unknown = [type for type, until in self._unknown_until.items() if until > now]
        return self._for_types(message, unknown, checked=False)

    def _for_types(self, message: Outgoing, types: list[str], checked: bool) -> NewMessage:
        call, body = message.by_name, message.new.body
        if isinstance(call, SignalReceived) and call.checked != checked and types:
            blob = next(iter(blobs_of(body)), None)  # A signal has one payload.
            changed = replace(call, checked=checked)
            body = self._database.envelope.write_with_blobs(changed, lambda _: blob)
        return replace(message.new, body=body, types="\n".join(types))

    def _refusal(self, type: str, call: Call) -> DriftwayError | None:
        known = self._contracts.get(type)
        if known is None or _accepts(known, call):
            return None
        reason = _explain(type, known, call)
        if isinstance(call, SignalReceived):
            return SignalRefusedError(f"{reason} The signal was not sent.")
        failure = Failure("PayloadError", reason)
        return UpdateRefusedError(f"The update {call.name!r} was refused: {failure}", failure)


def _kind(call: Call) -> Literal["signal", "update"]:
    return "signal" if isinstance(call, SignalReceived) else "update"


def _accepts(known: Sequence[Contract], call: Call) -> bool:
    return any(contract.accepts(_kind(call), call.name, call.args) for contract in known)


def _explain(type: str, known: Sequence[Contract], call: Call) -> str:
    kind = _kind(call)
    for contract in known:
        if (handler := contract.handlers(kind).get(call.name)) is not None:
            takes = ", ".join(parameter.name for parameter in handler.parameters)
            return (
                f"No known build of {type} accepts these arguments for the {kind} "
                f"{call.name}({takes}): {misfit(contract, handler, call.args)}."
            )
    names = sorted(known[0].handlers(kind))
    by_lower = {name.lower(): name for name in names}
    if nearest := difflib.get_close_matches(call.name.lower(), by_lower, n=1):
        hint = f"Did you mean {by_lower[nearest[0]]!r}?"
    else:
        hint = f"It has: {', '.join(names) or 'none'}. If the {kind} is new, deploy it first."
    return f"{type} has no {kind} named {call.name!r} in any known build. {hint}"


def _start_misfit(
    type: str, known: Sequence[Contract], args: Sequence[object], kwargs: Mapping[str, object]
) -> str | None:
    """Return why the newest build refuses the arguments, or None if any build takes them."""
    newest = None
    for contract in known:
        assert contract.body is not None, "a workflow's contract has a body"
        if kwargs and contract.body is not contract.activities.get(type):
            return "a workflow takes its arguments by position"
        if (reason := contract.body.misfit(Fitter(contract.types), args, kwargs)) is None:
            return None
        newest = newest or reason
    return newest


def _result_misfit(
    known: Sequence[Contract], activity: str, result: Raw, default: str | None
) -> str | None:
    """Return None if a build can read the result, or `default` if none calls the activity."""
    value = decode_shown(result)
    reasons = [
        Fitter(contract.types).misfit(contract.activities[activity].result, value)
        for contract in known
        if activity in contract.activities
    ]
    return None if None in reasons else next(iter(reasons), default)
