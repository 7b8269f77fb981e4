"""`Run`: the handle through which a client waits for a run, messages it and inspects it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import (
    Any,
    Generic,
    TypeVar,
    TypeVarTuple,
    overload,
)

from msgspec import Raw
from msgspec.json import decode

from driftway.client import errors
from driftway.client.actions import retry
from driftway.client.actions.methods import Actions, repair_action, step_name
from driftway.client.actions.performing import (
    Action,
    ActionResult,
    Actor,
    Target,
    for_one_call,
    perform,
)
from driftway.client.connection import Connection
from driftway.client.connector import Connector
from driftway.client.describe import describe
from driftway.client.history import blob_of, export_of, history_of
from driftway.client.messages import encode_args, message_id_of, send_message
from driftway.client.reset import IdTakenError
from driftway.client.run_streams import cursor_of, decoder_of, items_of
from driftway.client.timeouts import with_timeout
from driftway.client.updates import UpdateHandle, send_update
from driftway.client.views import Description, HistoryEvent
from driftway.model import events as e
from driftway.model.errors import DriftwayError, UsageError
from driftway.model.exports import Export
from driftway.model.failures import storable
from driftway.model.interceptors import CallKind, ClientCall
from driftway.model.names import Duration, check_name
from driftway.model.payloads.serializer import UNTYPED, Serializer
from driftway.model.payloads.signatures import Signature
from driftway.model.stacks import STACK_QUERY, Stack
from driftway.model.status import OPEN, decode_block
from driftway.model.stream_items import StreamItem
from driftway.routing.fleet import capable
from driftway.store.drivers import ExternalConnection
from driftway.store.reads import run_rows
from driftway.store.reads.history_pages import HistoryReader
from driftway.store.reads.run_rows import RunRow, RunStatus
from driftway.store.reads.run_streams import cursor_before_last
from driftway.store.writes import actions
from driftway.store.writes.action_log import NewEntry
from driftway.workflow.declare import handler_of

R = TypeVar("R", covariant=True)
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

QUERY_SECONDS = 10.0
EXPLAIN_SECONDS = 0.25
"""After `result` times out, how long to spend checking whether any worker serves it."""


class Run(Actions[ActionResult], Generic[R]):
    """A handle on a run. It follows continue-as-new.

    A handle from `Client.start` stays with the run that it started. One from `Client.run` refers to
    whichever run has the id at each call: the open one, or else the last to close.

    ```python
    run = client.run("pub-7", ApprovePublication)
    await run.signal(ApprovePublication.decide, decision)
    print(await run.result())
    ```
    """

    __slots__ = ("_actor", "_chain", "_checkpoint", "_codec", "_connector", "id")

    def __init__(
        self,
        connector: Connector,
        id: str,
        codec: Serializer,
        chain: str | None = None,
        checkpoint: tuple[Connection, int] | None = None,
        actor: Actor | None = None,
    ) -> None:
        self.id = id
        """The workflow id."""
        self._connector = connector
        self._codec = codec
        self._chain = chain
        self._checkpoint = checkpoint
        self._actor = actor

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    def acting_as(self, operator: str | None, *, request_id: str | None = None) -> "Run[R]":
        """Return a handle whose actions, signals and updates are logged under this name.

        The default name is DW_OPERATOR, or else user@host. An action that is repeated with the same
        `request_id` is done only once.

        ```python
        await client.run("order-7").acting_as("ada").pause()
        ```
        """
        actor = Actor.of(operator, request_id)
        return Run(self._connector, self.id, self._codec, self._chain, actor=actor)

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the run to close, and return its result. A `TimeoutError` does not stop the run.

        Raises `RunFailedError` if the run closed without a result, and `RunBlockedError`, without
        waiting, if it is blocked.

        ```python
        receipt = await run.result(timeout=30)
        ```
        """
        if timeout is not None:
            on_timeout = TimeoutError(
                f"Run {self.id} is still open. It keeps running; wait again later."
            )
            try:
                return await with_timeout(timeout, self.result, on_timeout)
            except TimeoutError:
                raise await self._no_worker_error() or on_timeout from None
        connection = self._connector.connection()
        if not connection.listening:
            await connection.listen()
        chain = self._chain or (await self._find()).chain
        checkpoint, self._checkpoint = self._checkpoint, None
        since = checkpoint[1] if checkpoint is not None and checkpoint[0] is connection else None
        answer = await connection.results.wait((chain, None), since)
        outcome = answer if isinstance(answer, str) else self._outcome(answer)
        closing = await connection.read(e.decode_closing, outcome)
        if type(closing) is not e.WorkflowCompleted:
            raise errors.run_failed(self.id, closing)
        result: R = self._codec.decode(closing.result)
        return result

    async def _no_worker_error(self) -> TimeoutError | None:
        """Explain a timeout if no worker serves the run, as when its type is misspelt."""
        with contextlib.suppress(DriftwayError, TimeoutError):
            async with asyncio.timeout(EXPLAIN_SECONDS):
                run = await self._find()
                live = await self._connector.connection().fleet.live_workers()
                if not capable(live, run.queue, run.marker, workflow=run.type):
                    return TimeoutError(
                        f"Run {self.id} is still open. {errors.no_worker_advice(run)}"
                    )
        return None

    def _outcome(self, status: RunStatus) -> str:
        """Return the outcome of a closed run, or raise `RunBlockedError` for a blocked one."""
        if status.outcome is None:
            assert status.block is not None
            block = self._connector.settings.envelope.show(decode_block, status.block)
            raise errors.run_blocked(self.id, block)
        return status.outcome

    @overload
    async def signal(
        self,
        handler: Callable[[Any, *Ts], object],
        /,
        *args: *Ts,
        message_id: str | None = None,
        connection: "ExternalConnection | None" = None,
    ) -> None: ...
    @overload
    async def signal(
        self,
        handler: str,
        /,
        *args: object,
        message_id: str | None = None,
        connection: "ExternalConnection | None" = None,
    ) -> None: ...
    async def signal(  # type: ignore[misc]
        self,
        handler: Any,
        /,
        *args: Any,
        message_id: str | None = None,
        connection: "ExternalConnection | None" = None,
    ) -> None:
        """Send a signal. Once this returns, the signal will reach its handler once and in order.

        A second message with the same `message_id` is acknowledged and not delivered, or raises
        `MessageIdConflictError` if it is for another handler. With your own `connection`, the
        signal is sent only if that connection's transaction commits.

        ```python
        await run.signal(ApprovePublication.decide, decision, message_id=request.id)
        ```
        """
        name, signature = handler_of(handler, "signal")
        id, entry = self._id_and_log_entry("signal", name, message_id)
        await self._intercepted(
            "signal",
            name,
            args,
            lambda args: send_message(
                self._connector,
                self.id,
                self._chain,
                e.SignalReceived(id, name, encode_args(name, signature, args), checked=True),
                transaction=connection,
                by_name=signature is None,
                entry=entry,
            ),
        )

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
        """Send an update and wait for its handler's result.

        Sending it again with the same `message_id` returns the first update's result.

        ```python
        count = await run.update(Cart.add, item)
        ```
        """
        return await self._update(handler, args, message_id, timeout, until_accepted=False)

    @overload
    async def start_update(
        self,
        handler: Callable[[Any, *Ts], Awaitable[T]],
        /,
        *args: *Ts,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> UpdateHandle[T]: ...
    @overload
    async def start_update(
        self,
        handler: Callable[[Any, *Ts], T],
        /,
        *args: *Ts,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> UpdateHandle[T]: ...
    @overload
    async def start_update(
        self,
        handler: str,
        /,
        *args: object,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> UpdateHandle[Any]: ...
    async def start_update(  # type: ignore[misc]
        self,
        handler: Any,
        /,
        *args: Any,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> UpdateHandle[Any]:
        """Send an update, and wait only until its validator has passed and its handler has started.

        Raises `UpdateRefusedError` if the run refuses it. The handle gives the handler's result.

        ```python
        update = await run.start_update(Order.refund, amount, message_id="refund-1")
        ```
        """
        handle: UpdateHandle[Any] = await self._update(
            handler, args, message_id, timeout, until_accepted=True
        )
        return handle

    @overload
    def get_update(self, message_id: str) -> UpdateHandle[Any]: ...
    @overload
    def get_update(
        self, message_id: str, handler: Callable[..., Awaitable[T]]
    ) -> UpdateHandle[T]: ...
    @overload
    def get_update(self, message_id: str, handler: Callable[..., T]) -> UpdateHandle[T]: ...
    def get_update(self, message_id: str, handler: Any = None) -> UpdateHandle[Any]:
        """Return a handle on an earlier update, with no I/O. Pass its handler for a typed result.

        ```python
        receipt = await run.get_update("refund-1", Order.refund).result()
        ```
        """
        signature = None if handler is None else handler_of(handler, "update")[1]
        codec = UNTYPED if signature is None else signature.result
        id = check_name(message_id, "message id")
        return UpdateHandle(self._connector, self.id, self._chain, id, codec)

    def _id_and_log_entry(
        self, kind: str, name: str, message_id: str | None
    ) -> tuple[str, NewEntry | None]:
        """Return a message's id, and what to log if an operator sends it."""
        if self._actor is None:
            return message_id_of(message_id), None
        entry = self._actor.entry(kind, f"Sent the {kind} {name}.")
        return message_id_of(entry.request_id if message_id is None else message_id), entry

    def _update(
        self,
        handler: object,
        args: Sequence[object],
        message_id: str | None,
        timeout: Duration | None,
        until_accepted: bool,
    ) -> Awaitable[Any]:
        name, signature = handler_of(handler, "update")
        id, entry = self._id_and_log_entry("update", name, message_id)
        codec = UNTYPED if signature is None else signature.result

        async def send(args: Sequence[object]) -> Any:
            work = partial(
                send_update,
                self._connector,
                self.id,
                self._chain,
                e.UpdateReceived(id, name, encode_args(name, signature, args)),
                by_name=signature is None,
                until_accepted=until_accepted,
                entry=entry,
            )
            on_timeout = TimeoutError(
                f"The update {name!r} has no answer yet, and may still be handled. "
                f"To wait for it, send it again with the message id {id!r}."
            )
            chain, result = await with_timeout(timeout, work, on_timeout)
            if until_accepted:
                return UpdateHandle(self._connector, self.id, chain, id, codec)
            assert result is not None
            return codec.decode(result)

        return self._intercepted("update", name, args, send)

    @overload
    async def query(
        self, handler: Callable[[Any, *Ts], T], /, *args: *Ts, timeout: Duration = QUERY_SECONDS
    ) -> T: ...
    @overload
    async def query(
        self, handler: str, /, *args: object, timeout: Duration = QUERY_SECONDS
    ) -> Any: ...
    async def query(self, handler: Any, /, *args: Any, timeout: Duration = QUERY_SECONDS) -> Any:  # type: ignore[misc]
        """Read the state of an open or closed run. It reflects every message acknowledged so far.

        ```python
        status = await run.query(ApprovePublication.status)
        ```
        """
        name, signature = handler_of(handler, "query")
        return await self._intercepted(
            "query", name, args, partial(self._query, name, signature, timeout)
        )

    async def _query(
        self, name: str, signature: Signature | None, timeout: Duration, args: Sequence[object]
    ) -> Any:
        data = encode_args(name, signature, args)
        codec = UNTYPED if signature is None else signature.result
        run, queries = await self._find(to_query=True), await self._connector.connection().queries()
        on_timeout = errors.NoWorkerError(
            f"No worker answered the query {name!r} in time. Check the workers, or wait longer."
        )
        return codec.decode(
            await with_timeout(timeout, lambda: queries.ask(run, name, data), on_timeout)
        )

    @overload
    def stream(
        self, annotation: type[T], /, *, after: int | str | None = None, follow: bool = True
    ) -> AsyncGenerator[StreamItem[T]]: ...
    @overload
    def stream(
        self, annotation: object = Any, /, *, after: int | str | None = None, follow: bool = True
    ) -> AsyncGenerator[StreamItem[Any]]: ...
    async def stream(
        self, annotation: object = Any, /, *, after: int | str | None = None, follow: bool = True
    ) -> AsyncGenerator[StreamItem[Any]]:
        """Yield what the run and its activities emit, in order, until the run has closed.

        It starts at the first item, or `after` the `cursor` of one. With `follow=False`, it ends at
        the items that are stored so far. Values are decoded as `annotation`.

        ```python
        async for item in run.stream(after=cursor):
            print(item.value)
            cursor = item.cursor
        ```
        """
        pages = stream_pages(self, decoder_of(annotation), after, follow)
        async with contextlib.aclosing(pages):
            async for page in pages:
                for item in page:
                    yield item

    async def cancel(self, reason: str = "") -> None:
        """Ask the run to stop. Its code sees `asyncio.CancelledError`, and may clean up.

        ```python
        await run.cancel("The customer withdrew the order")
        ```
        """
        await self._intercepted("cancel", "", (reason,), lambda args: self._cancel(*args))

    async def _cancel(self, reason: str) -> None:
        message = e.CancelRequested(storable(reason))
        entry = for_one_call(self._actor).entry("cancel", "Asked the run to cancel.", reason)
        await send_message(self._connector, self.id, self._chain, message, entry=entry)

    async def terminate(self, reason: str = "") -> None:
        """Close the run immediately. None of its code runs, so nothing is undone.

        ```python
        await run.terminate("Started by mistake")
        ```
        """
        await self._intercepted("terminate", "", (reason,), lambda args: self._terminate(*args))

    async def _terminate(self, reason: str) -> None:
        connection, run = self._connector.connection(), await self._find_open()
        database, event = await connection.database(), e.WorkflowTerminated(storable(reason))
        entry = for_one_call(self._actor).entry("terminate", "Terminated the run.", reason)
        ended = await actions.terminate(database, run.chain, event, entry)
        connection.notify(ended.notifications)
        # Nothing changed: either the run closed by itself, or this is a retry after a lost reply.
        if not ended.runs and (await self._find(run.chain)).status != "terminated":
            raise errors.closed(self.id)

    async def repair(self) -> bool:
        """Have the workers retry a blocked run. Return False if there was nothing to retry."""
        try:
            await self._perform(repair_action())
        except errors.ActionRefusedError:
            return False
        return True

    async def preview_retry(self, *, step: int | str | None = None) -> ActionResult:
        """Return what `retry` would do, and change nothing.

        ```python
        if not (await run.preview_retry()).undone:
            await run.retry()
        ```
        """
        connection, run = self._connector.connection(), await self._find()
        target = Target(run, await connection.database(), connection)
        return await retry.preview(None if step is None else step_name(step), target)

    async def _perform(self, action: Action) -> ActionResult:
        connection, chain = self._connector.connection(), (await self._find()).chain
        result = (await perform(connection, for_one_call(self._actor), action, [chain]))[chain]
        if isinstance(result, IdTakenError):
            later = await Run(self._connector, result.id, UNTYPED)._find()
            handle: Run[Any] = Run(self._connector, result.id, UNTYPED, later.chain)
            raise errors.already_started(str(result), handle, later.status)
        if isinstance(result, DriftwayError):
            raise result
        self._checkpoint = None  # A result that was pushed earlier may be outdated now.
        return result

    async def describe(
        self, *, generation: int | None = None, limit: int | None = None
    ) -> Description:
        """Return the run's status, its outcome, what it waits for and its timeline.

        `generation` selects an earlier run of a continue-as-new chain, from 0. With `limit`, each
        list has at most that many items and only a bounded part of history is fetched. The
        description's `truncated` then names the lists that were cut short.

        ```python
        description = await run.describe(limit=25)
        print(description.status, description.waiting_for)
        ```
        """
        run = await self._find_generation(generation)
        reader = HistoryReader(await self._connector.database(), run)
        return await describe(reader, self._connector.settings.compatibility, limit)

    async def stack(self, *, timeout: Duration = QUERY_SECONDS) -> Stack:
        """Ask a worker where each of the run's tasks is waiting, with the source lines.

        For a blocked run, these are the waits after its last turn or, if no worker can replay that
        far, the waits at the point where replay stopped.

        ```python
        for task in (await run.stack()).tasks:
            print(task.name, "waits for", task.waiting_for)
        ```
        """
        run = await self._find(to_query=True)
        if run.status not in OPEN or run.delayed:
            return Stack()
        queries, args = await self._connector.connection().queries(), encode_args("", None, ())
        on_timeout = errors.NoWorkerError(
            f"No worker sent the stack of {self.id} in time. Check the workers, or wait longer."
        )
        data = await with_timeout(timeout, lambda: queries.ask(run, STACK_QUERY, args), on_timeout)
        return decode(data, type=Stack)

    async def history(self, *, generation: int | None = None) -> list[HistoryEvent]:
        """Return all the run's events in order. `generation` is as for `describe`.

        ```python
        for item in await run.history():
            print(item.turn, item.type)
        ```
        """
        run = await self._find_generation(generation)
        return await history_of(await self._connector.database(), run, reveal=True)

    async def blob_json(self, blob_id: str) -> bytes:
        """Return the JSON of a payload that `describe` or `history` shows as `(blob ID, ...)`.

        ```python
        args = json.loads(await run.blob_json("5f2b0c1e9d7a4b3c8e6f1a2d3c4b5a69"))
        ```
        """
        run = await self._find_generation(None)
        return await blob_of(await self._connector.database(), run, blob_id)

    async def export(self, *, generation: int | None = None) -> Export:
        """Export the run for `driftway.testing.replay` and `dw check`.

        ```python
        Path("order.json").write_bytes((await run.export()).to_json())
        ```
        """
        run = await self._find_generation(generation)
        return await export_of(await self._connector.database(), run)

    def _intercepted(
        self,
        kind: CallKind,
        name: str,
        args: Sequence[object],
        work: Callable[[Sequence[Any]], Awaitable[T]],
    ) -> Awaitable[T]:
        """Call `work` through the interceptors, with the arguments as they have left them."""
        if (interceptors := self._connector.settings.interceptors) is None:
            return work(args)
        call = ClientCall(kind, name, self.id, args, {})
        return interceptors.client_call(call, lambda: work(call.args))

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


async def stream_pages(
    run: Run[Any],
    decode: Callable[[Raw], T],
    after: int | str | None,
    follow: bool,
    *,
    last: int | None = None,
    redact: bool = False,
) -> AsyncGenerator[Iterator[StreamItem[T]]]:
    """Yield a run's items as they are read from Postgres, a page at a time.

    The first page is empty, and shows that the run exists. With no cursor, `last` skips all but
    that many of the stored items. With `redact`, items that need a missing key are placeholders.
    """
    cursor, connection = cursor_of(after), run._connector.connection()
    chain, database = run._chain or (await run._find()).chain, await connection.database()
    if follow:
        await connection.listen()
    if last is not None and not cursor:
        cursor = await cursor_before_last(database, chain, last)
    yield iter(())
    async with contextlib.aclosing(connection.streams.pages(chain, cursor, follow)) as pages:
        async for page in pages:
            yield items_of(page, cursor, database.envelope, decode, redact)
