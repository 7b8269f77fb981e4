"""Send an update, and wait until the run has accepted it or has replied."""

from typing import Generic, TypeVar

from msgspec import Raw

from driftway.client import errors
from driftway.client.connector import Connector
from driftway.client.messages import send_message
from driftway.client.results import Key
from driftway.client.timeouts import with_timeout
from driftway.model import events as e
from driftway.model.names import Duration
from driftway.model.payloads.serializer import Serializer
from driftway.model.status import decode_block
from driftway.store.reads import run_rows
from driftway.store.writes.action_log import NewEntry

R = TypeVar("R", covariant=True)


class UpdateHandle(Generic[R]):
    """A handle on an update that has been sent, from `Run.start_update` or `Run.get_update`.

    ```python
    update = await run.start_update(Order.refund, amount)
    print(update.id, await update.result())
    ```
    """

    __slots__ = ("_chain", "_codec", "_connector", "id", "workflow_id")

    def __init__(
        self, connector: Connector, workflow_id: str, chain: str | None, id: str, codec: Serializer
    ) -> None:
        self.id = id
        """The update's message id. Pass it to `Run.get_update` in any process."""
        self.workflow_id = workflow_id
        self._connector = connector
        self._chain = chain
        self._codec = codec

    def __repr__(self) -> str:
        return f"<UpdateHandle {self.id} of {self.workflow_id}>"

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the handler's result. A `TimeoutError` does not stop the handler.

        It raises what `Run.update` raises, or `UpdateNotFoundError` if the run has no such update.

        ```python
        receipt = await client.run("order-7").get_update("refund-1").result(timeout=30)
        ```
        """
        on_timeout = TimeoutError(
            f"The update {self.id!r} has no answer yet, and may still be handled. Wait again later."
        )
        result: R = self._codec.decode(await with_timeout(timeout, self._wait, on_timeout))
        return result

    async def _wait(self) -> Raw:
        connector, connection = self._connector, self._connector.connection()
        if not connection.listening:
            await connection.listen()
        database = await connection.database()
        found = await run_rows.find_update(database, self.workflow_id, self._chain, self.id)
        if found is None:
            raise errors.not_found(self.workflow_id)
        if found.name is None:
            raise errors.UpdateNotFoundError(
                f"Run {self.workflow_id} has no update with the id {self.id!r}. It was never sent "
                "to this run, or has been pruned."
            )
        reply = found.reply or await _reply(connector, self.workflow_id, (found.run, self.id), None)
        assert reply is not None
        return await _result_in(connector, reply, found.name or self.id)


async def send_update(
    connector: Connector,
    workflow_id: str,
    chain: str | None,
    message: e.UpdateReceived,
    *,
    by_name: bool,
    until_accepted: bool,
    entry: NewEntry | None,
) -> tuple[str, Raw | None]:
    """Send an update. Return the id of the run's row, and the result unless `until_accepted`."""
    connection = connector.connection()
    if not connection.listening:
        await connection.listen()
    checkpoint = connection.results.checkpoint
    sent = await send_message(
        connector, workflow_id, chain, message, watcher=connection.id, by_name=by_name, entry=entry
    )
    since = None if sent.duplicate else checkpoint
    reply = await _reply(connector, workflow_id, (sent.run, message.id), since, until_accepted)
    if reply is None:
        return sent.run, None
    try:
        return sent.run, await _result_in(connector, reply, message.name)
    except errors.UpdateFailedError:
        if not until_accepted:
            raise
        return sent.run, None  # It was accepted, however soon its handler then failed.


async def _reply(
    connector: Connector,
    workflow_id: str,
    key: Key,
    checkpoint: int | None,
    until_accepted: bool = False,
) -> str | None:
    """Return the stored reply, or None if `until_accepted` and the handler has only started."""
    answer = await connector.connection().results.wait(key, checkpoint, until_accepted)
    if isinstance(answer, str):
        return answer
    if answer.reply is not None or (until_accepted and answer.handler_started):
        return answer.reply
    if answer.outcome is not None:
        raise errors.closed(workflow_id)
    assert answer.block is not None
    block = connector.settings.envelope.show(decode_block, answer.block)
    raise errors.run_blocked(workflow_id, block)


async def _result_in(connector: Connector, text: str, name: str) -> Raw:
    reply = await connector.connection().read(e.decode_reply, text)
    if isinstance(reply, e.UpdateCompleted):
        return reply.result
    failure, what = reply.failure, f"The update {name!r}"
    if isinstance(reply, e.UpdateRefused):
        raise errors.UpdateRefusedError(f"{what} was refused: {failure}", failure)
    raise errors.UpdateFailedError(f"{what} failed: {failure}", failure)
