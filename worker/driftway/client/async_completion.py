"""Complete, fail or heartbeat an activity by its token (async completion)."""

from msgspec import Raw

from driftway.client.connection import Connection
from driftway.client.errors import ActivityClosedError
from driftway.model.errors import UsageError
from driftway.model.events import ActivityCompleted, ActivityFailed
from driftway.model.failures import ApplicationError, Failure, failure_of
from driftway.model.payloads.serializer import encode_inline, encode_untyped
from driftway.model.tokens import key_of
from driftway.store.writes import async_completion


async def complete(connection: Connection, token: str, result: object, message_id: str) -> None:
    data = Raw(encode_untyped(result, "The activity's result"))
    key, step, attempt = await _resolve_token(connection, token, data)
    await _record_outcome(
        connection, key, message_id, ActivityCompleted(step, data, attempt, outside=True)
    )


def failure_from(error: Exception | str) -> Failure:
    if not isinstance(error, Exception | str):
        raise UsageError(
            f"An activity cannot fail with {type(error).__name__}. Give an exception or a message."
        )
    return failure_of(ApplicationError(error) if isinstance(error, str) else error)


async def fail(connection: Connection, token: str, error: Exception | str, message_id: str) -> None:
    failure = failure_from(error)
    key, step, attempt = await _resolve_token(connection, token)
    await _record_outcome(connection, key, message_id, ActivityFailed(step, failure, attempt))


async def heartbeat(connection: Connection, token: str, progress: object) -> None:
    database, saved = await connection.database(), None
    if progress is not None:
        saved = database.envelope.write_value(encode_inline(progress, "The activity's progress"))
    if not await async_completion.beat(
        database, key_of(await connection.token_secret(), token), saved
    ):
        raise _closed()


async def _resolve_token(
    connection: Connection, token: str, result: Raw | None = None
) -> tuple[str, int, int]:
    """Return the activity's task key, its step and its current attempt. Check any result."""
    key = key_of(await connection.token_secret(), token)
    task = await async_completion.find(await connection.database(), key)
    if task is not None and result is not None:
        await connection.known_builds.check_result(task.workflow_type, task.activity, result)
    return key, int(key.partition(":")[2]), 1 if task is None else task.attempt


async def _record_outcome(
    connection: Connection, key: str, message_id: str, outcome: ActivityCompleted | ActivityFailed
) -> None:
    database = await connection.database()
    notifications = await async_completion.settle(
        database, key, message_id, await connection.write(outcome)
    )
    if notifications is None:
        raise _closed()
    connection.notify(notifications)


def _closed() -> ActivityClosedError:
    return ActivityClosedError(
        "The activity has ended: it has an outcome already, or timed out, was cancelled, or "
        "its run has closed. Nothing was recorded. `dw workflow:history` shows which."
    )
