"""A handle on one workflow id."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import (
    Any,
    Generic,
    TypeVar,
    TypeVarTuple,
    assert_never,
    overload,
)

from msgspec import Raw

from driftway.client import errors, reset
from driftway.client.connection import Connection
from driftway.client.connector import Connector
from driftway.client.describe import describe
from driftway.client.history import export_of, history_of
from driftway.client.views import Description, HistoryEvent
from driftway.model import events as e
from driftway.model.errors import DriftwayError, UsageError
from driftway.model.exports import Export
from driftway.model.failures import storable
from driftway.model.ids import new_id
from driftway.model.interceptors import CallKind, ClientCall
from driftway.model.limits import UNREAD_MESSAGES
from driftway.model.names import Duration, check_duration, check_name
from driftway.model.payloads.serializer import UNTYPED, Serializer, encode_untyped_args
from driftway.model.payloads.signatures import Signature
from driftway.model.status import OPEN, decode_block
from driftway.routing.fleet import capable
from driftway.store.reads import run_rows
from driftway.store.reads.history_pages import HistoryReader
from driftway.store.reads.run_rows import RunRow, RunStatus
from driftway.store.writes import runs
from driftway.store.writes.external_transactions import Borrowed
from driftway.store.writes.runs import (
    MessageAccepted,
    MessageIdConflict,
    MessageRefused,
)
from driftway.workflow.declare import HandlerKind, handler_of

R = TypeVar("R", covariant=True)
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

QUERY_SECONDS = 10.0
_EXPLAIN_SECONDS = 0.25


def encode_args(name: str, signature: Signature | None, args: Sequence[object]) -> Raw:
    return encode_untyped_args(args, name) if signature is None else signature.encode(args)


def call_of(
    handler: object, kind: HandlerKind, args: Sequence[object]
) -> tuple[str, Raw, Serializer]:
    """A handler's name, its arguments as JSON, and the codec for its result."""
    name, signature = handler_of(handler, kind)
    codec = UNTYPED if signature is None else signature.result
    return name, encode_args(name, signature, args), codec


def message_id_of(given: str | None) -> str:
    return new_id() if given is None else check_name(given, "message id")


def handler_label(message: e.Message) -> str | None:
    """What a message's receipt keeps, to tell a repeat from another message with its id."""
    if isinstance(message, e.CancelRequested):
        return None
    return f"{'signal' if isinstance(message, e.SignalReceived) else 'update'} {message.name}"


async def _within(timeout: Duration, work: Callable[[], Awaitable[T]], late: Exception) -> T:
    try:
        async with asyncio.timeout(check_duration(timeout, "timeout")) as limit:
            return await work()
    except TimeoutError:
        if limit.expired():
            raise late from None
        raise


class Run(Generic[R]):
    """A handle follows continue-as-new.

    One from `Client.start` stays with the run that it started. One from `Client.run` means
    whichever run has the id when a call is made: the open one, or else the last to close.
    """

    __slots__ = ("_chain", "_codec", "_connector", "_mark", "id")

    def __init__(
        self,
        connector: Connector,
        id: str,
        codec: Serializer,
        chain: str | None = None,
        mark: tuple[Connection, int] | None = None,
    ) -> None:
        self.id = id
        """The workflow id."""
        self._connector = connector
        self._codec = codec
        self._chain = chain
        self._mark = mark

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the run to close. The run goes on after a `TimeoutError`.

        Raises `RunFailedError` if it closed without a result, and `RunBlockedError` at once if it
        is blocked.
        """
        if timeout is not None:
            late = TimeoutError(f"Run {self.id} is still open. It goes on; wait again later.")
            try:
                return await _within(timeout, self.result, late)
            except TimeoutError:
                raise await self._unserved() or late from None
        connection = self._connector.connection()
        if not connection.listening:
            await connection.listen()
        chain = self._chain or (await self._find()).chain
        mark, self._mark = self._mark, None
        since = mark[1] if mark is not None and mark[0] is connection else None
        answer = await connection.waiting.wait((chain, None), since)
        outcome = answer if isinstance(answer, str) else self._outcome(answer)
        closing = self._connector.settings.seals.read(e.decode_closing, outcome)
        if type(closing) is not e.WorkflowCompleted:
            raise errors.run_failed(self.id, closing)
        result: R = self._codec.decode(closing.result)
        return result

    async def _unserved(self) -> TimeoutError | None:
        """A misspelt type, or a worker that nobody started, would otherwise look like slowness."""
        with contextlib.suppress(DriftwayError, TimeoutError):
            async with asyncio.timeout(_EXPLAIN_SECONDS):
                run = await self._find()
                members = await self._connector.connection().fleet.members()
                if not capable(members, run.queue, run.marker, workflow=run.type):
                    return TimeoutError(f"Run {self.id} is still open. {errors.unserved(run)}")
        return None

    def _outcome(self, standing: RunStatus) -> str:
        if standing.outcome is None:
            assert standing.block is not None
            block = self._connector.settings.seals.show(decode_block, standing.block)
            raise errors.run_blocked(self.id, block)
        return standing.outcome

    @overload
    async def signal(
        self,
        handler: Callable[[Any, *Ts], object],
        /,
        *args: *Ts,
        message_id: str | None = None,
        connection: "Borrowed | None" = None,
    ) -> None: ...
    @overload
    async def signal(
        self,
        handler: str,
        /,
        *args: object,
        message_id: str | None = None,
        connection: "Borrowed | None" = None,
    ) -> None: ...
    async def signal(  # type: ignore[misc]
        self,
        handler: Any,
        /,
        *args: Any,
        message_id: str | None = None,
        connection: "Borrowed | None" = None,
    ) -> None:
        """Send a message. Once this returns, it will reach its handler once and in order.

        A second message with the same `message_id` is acknowledged and not delivered, or raises
        `MessageIdConflictError` if it is for another handler. With an asyncpg `connection`, the
        message is sent only if its transaction commits.

            await run.signal(ApprovePublication.decide, decision, message_id=request.id)
        """
        name, data, _ = call_of(handler, "signal", args)
        id = message_id_of(message_id)
        message = e.SignalReceived(id, name, data)
        await self._through("signal", name, args, lambda: self._send(id, message, None, connection))

    @overload
    async def update(
        self,
        handler: Callable[[Any, *Ts], Awaitable[T]],
        /,
        *args: *Ts,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    async def update(
        self,
        handler: Callable[[Any, *Ts], T],
        /,
        *args: *Ts,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    async def update(
        self,
        handler: str,
        /,
        *args: object,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any: ...
    async def update(  # type: ignore[misc]
        self,
        handler: Any,
        /,
        *args: Any,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Send a message and wait for its handler's result.

        Sent again with the same `message_id`, it gives the first one's answer.

            count = await run.update(Cart.add, item)
        """
        name, data, codec = call_of(handler, "update", args)
        message = e.UpdateReceived(message_id_of(message_id), name, data)
        return await self._through(
            "update", name, args, lambda: self._update_within(timeout, message, codec)
        )

    async def _update_within(
        self, timeout: Duration | None, message: e.UpdateReceived, codec: Serializer
    ) -> Any:
        if timeout is None:
            return codec.decode(await self._update(message))
        late = TimeoutError(
            f"The update {message.name!r} has no answer yet, and may still be handled. "
            f"To wait for it, send it again with the message id {message.id!r}."
        )
        return codec.decode(await _within(timeout, lambda: self._update(message), late))

    async def _update(self, message: e.UpdateReceived) -> Raw:
        connection = self._connector.connection()
        if not connection.listening:
            await connection.listen()
        mark = connection.waiting.mark
        verdict = await self._send(message.id, message, connection.id)
        key = (verdict.run, message.id)
        answer = await connection.waiting.wait(key, None if verdict.duplicate else mark)
        if not isinstance(answer, str):
            if answer.reply is None:
                self._outcome(answer)
                raise errors.closed(self.id)
            answer = answer.reply
        reply = self._connector.settings.seals.read(e.decode_reply, answer)
        if isinstance(reply, e.UpdateCompleted):
            return reply.result
        failure, what = reply.failure, f"The update {message.name!r}"
        if isinstance(reply, e.UpdateRefused):
            raise errors.UpdateRefusedError(f"{what} was refused: {failure}", failure)
        raise errors.UpdateFailedError(f"{what} failed: {failure}", failure)

    @overload
    async def query(
        self, handler: Callable[[Any, *Ts], T], /, *args: *Ts, timeout: Duration = QUERY_SECONDS
    ) -> T: ...
    @overload
    async def query(
        self, handler: str, /, *args: object, timeout: Duration = QUERY_SECONDS
    ) -> Any: ...
    async def query(self, handler: Any, /, *args: Any, timeout: Duration = QUERY_SECONDS) -> Any:  # type: ignore[misc]
        """Read the run's state, open or closed. It reflects every message acknowledged before.

        status = await run.query(ApprovePublication.status)
        """
        name, data, codec = call_of(handler, "query", args)
        return await self._through(
            "query", name, args, lambda: self._query(name, data, codec, timeout)
        )

    async def _query(self, name: str, data: Raw, codec: Serializer, timeout: Duration) -> Any:
        run, queries = await self._find(to_query=True), await self._connector.connection().queries()
        late = errors.NoWorkerError(
            f"No worker answered the query {name!r} in time. Check the workers, or wait longer."
        )
        return codec.decode(await _within(timeout, lambda: queries.ask(run, name, data), late))

    async def cancel(self, reason: str = "") -> None:
        """Ask the run to stop. Its code sees `asyncio.CancelledError`, and may clean up."""
        id, message = new_id(), e.CancelRequested(storable(reason))
        await self._through("cancel", "", (reason,), lambda: self._send(id, message))

    async def terminate(self, reason: str = "") -> None:
        """Close the run now. None of its code runs, so nothing is undone."""
        await self._through("terminate", "", (reason,), lambda: self._terminate(reason))

    async def _terminate(self, reason: str) -> None:
        connection, run = self._connector.connection(), await self._find_open()
        database, event = await connection.database(), e.WorkflowTerminated(storable(reason))
        ended = await runs.end(database, [run.chain], event)
        connection.pass_on(ended.notifications)
        # With no verdict, either it closed by itself or this call's first reply was lost.
        if not ended.runs and (await self._find(run.chain)).status != "terminated":
            raise errors.closed(self.id)

    async def repair(self) -> bool:
        """Have the workers try a blocked run again. False if it was not blocked."""
        connection, run = self._connector.connection(), await self._find_open()
        retried = await runs.retry(await connection.database(), [run.chain])
        connection.pass_on(retried.notifications)
        return bool(retried.runs)

    async def reset(self, turn: int, reason: str = "") -> None:
        """Begin a new run that has this one's history up to and with `turn`, open or closed.

        The signals and updates that came later are delivered again. The old run is kept whole as
        the generation before, and is terminated if it was open.
        """
        connection, run = self._connector.connection(), await self._find()
        database = await connection.database()
        notifications = await reset.reset(database, run, turn, storable(reason))
        if notifications is None:
            later = await Run(self._connector, self.id, UNTYPED)._find()
            raise errors.already_started(
                f"A later run has the id {self.id!r}. Only the latest can be reset.",
                Run(self._connector, self.id, UNTYPED, later.chain),
                later.status,
            )
        connection.pass_on(notifications)
        self._mark = None

    async def describe(
        self, *, generation: int | None = None, limit: int | None = None
    ) -> Description:
        run = await self._find_generation(generation)
        reader = HistoryReader(await self._connector.database(), run)
        return await describe(reader, self._connector.settings.compatibility, limit)

    async def history(self, *, generation: int | None = None) -> list[HistoryEvent]:
        """The run's events in order. `generation` picks a run that has continued as new."""
        run = await self._find_generation(generation)
        return await history_of(await self._connector.database(), run)

    async def export(self, *, generation: int | None = None) -> Export:
        """The run, for `driftway.testing.replay` and `dw check`. Save its `to_json()`."""
        run = await self._find_generation(generation)
        return await export_of(await self._connector.database(), run)

    def _through(
        self, kind: CallKind, name: str, args: Sequence[object], work: Callable[[], Awaitable[T]]
    ) -> Awaitable[T]:
        if (interceptors := self._connector.settings.interceptors) is None:
            return work()
        return interceptors.client_call(ClientCall(kind, name, self.id, args, {}), work)

    async def _send(
        self,
        id: str,
        message: e.Message,
        watcher: str | None = None,
        within: "Borrowed | None" = None,
        may_start: bool = False,
    ) -> MessageAccepted:
        most = None if type(message) is e.CancelRequested else UNREAD_MESSAGES
        body = self._connector.settings.seals.write(message)
        handler = handler_label(message)
        has_payload = type(message) is not e.CancelRequested or bool(message.reason)
        new = runs.NewMessage(
            self.id, self._chain, id, body, watcher, most, handler, may_start, has_payload
        )
        verdict = await self._connector.connection().send(new, within)
        match verdict:
            case MessageAccepted():
                return verdict
            case MessageRefused.RUN_NOT_FOUND:
                raise errors.not_found(self.id)
            case MessageRefused.RUN_CLOSED | MessageRefused.RUN_CLOSING:
                raise errors.closed(self.id)
            case MessageIdConflict(earlier):
                raise errors.MessageIdConflictError(
                    f"Run {self.id} already had a message with the id {id!r} ({earlier}), so "
                    f"this one ({handler}) was not sent. Give each message its own message_id."
                )
            case MessageRefused.INBOX_FULL:
                raise errors.InboxFullError(
                    f"Run {self.id} has {UNREAD_MESSAGES:,} unread messages, which is the limit. "
                    "Start or repair a worker for it, then send this one again."
                )
            case _:
                assert_never(verdict)

    async def _find(self, chain: str | None = None, *, to_query: bool = False) -> RunRow:
        database = await self._connector.database()
        run = await run_rows.find(database, self.id, chain or self._chain, to_query=to_query)
        if run is None:
            raise errors.not_found(self.id)
        return run

    async def _find_open(self) -> RunRow:
        run = await self._find()
        if run.status not in OPEN:
            raise errors.closed(self.id)
        return run

    async def _find_generation(self, generation: int | None) -> RunRow:
        run = await self._find()
        if generation is None or generation == run.generation:
            return run
        if not 0 <= generation < run.generation:
            raise UsageError(f"Run {self.id} has the generations 0 to {run.generation} only.")
        database = await self._connector.database()
        archived = await run_rows.find_archived(database, self.id, run.chain, generation)
        if archived is None:
            raise errors.not_found(self.id)
        return archived
