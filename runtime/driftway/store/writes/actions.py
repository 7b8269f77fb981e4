"""What operators' actions read and write. Each `transaction` has locked the run with `lock`."""

from collections.abc import Sequence

from msgspec import Struct

from driftway.model import events as e
from driftway.store.blobs import loading, whole_runs, writing
from driftway.store.database import Database, LockTimeoutError
from driftway.store.reads.run_rows import COLUMNS, RunRow
from driftway.store.results import ChangedRuns, Notification, call, call_for_notifications, runs_of
from driftway.store.writes.action_log import NewEntry


class LockedTask(Struct, frozen=True):
    key: str
    step: int
    name: str
    attempt: int
    running: bool


_LOCK = "SELECT driftway.lock_runs($1::uuid[] || CASE WHEN $2 THEN driftway.related_runs($1) END)"
_ROWS = COLUMNS + "FROM driftway.runs r WHERE r.id = ANY ($1)"
_PAUSE = "SELECT driftway.pause_run($1)"
_RESUME = "SELECT * FROM driftway.resume_run($1)"
_TERMINATE = "SELECT * FROM driftway.terminate_run($1, $2, $3::text::json, $4)"
_LOCK_TASKS = """
SELECT key, step, name, attempt, worker IS NOT NULL FROM driftway.tasks
WHERE key > $1 AND key < $1 || '~' AND (step::text = $2 OR name = $2) ORDER BY step FOR UPDATE
"""
_CALL = "SELECT call FROM driftway.tasks WHERE key = $1"
_RETRY_TASK = "SELECT * FROM driftway.retry_task_now($1, $2)"
_UNREAD = "SELECT n, body FROM driftway.inbox WHERE run_id = $1 AND generation IS NULL ORDER BY n"
_WITHDRAW = "SELECT driftway.withdraw_from_inbox($1, $2)"
_FENCE = "SELECT driftway.fence_out_turn($1)"
_SET_START = "UPDATE driftway.runs SET start = $2 WHERE id = $1"
_ADD_TURN = "SELECT driftway.add_operator_turn($1, $2)"
_REPLY = """
UPDATE driftway.receipts SET reply = $3
WHERE run_id = $1 AND message_id = $2 AND watcher IS NOT NULL
RETURNING 'tell', run_id::text, message_id, watcher, NULL
"""
_KEEP = """
INSERT INTO driftway.set_aside_messages (run_id, message_id, at, body)
VALUES ($1, $2, driftway.now(), $3) ON CONFLICT DO NOTHING
"""
_KEPT = "SELECT body FROM driftway.set_aside_messages WHERE run_id = $1 ORDER BY at LIMIT $2"
_FORGET = "DELETE FROM driftway.set_aside_messages WHERE run_id = $1 AND message_id = $2"
_HOLD_BLOBS = "SELECT driftway.hold_blobs(ARRAY[$1::uuid], ARRAY[$2::text])"
_DELIVER = "SELECT * FROM driftway.append_to_inbox(ARRAY[$1::uuid], NULL, ARRAY[$2::text])"


async def lock(transaction: Database, chains: Sequence[str], *, related: bool) -> dict[str, RunRow]:
    """Lock runs until the transaction ends, and read them. `related` also locks their families."""
    await transaction.fetch(_LOCK, chains, related)
    return await rows(transaction, chains)


async def rows(database: Database, chains: Sequence[str]) -> dict[str, RunRow]:
    return {row[0]: RunRow(*row) for row in await database.fetch(_ROWS, chains)}


async def pause(transaction: Database, chain: str) -> None:
    await transaction.fetch(_PAUSE, chain)


async def resume(transaction: Database, chain: str) -> list[Notification]:
    return await call_for_notifications(transaction, _RESUME, chain)


async def terminate(
    database: Database, chain: str, event: e.WorkflowTerminated, entry: NewEntry
) -> ChangedRuns:
    """Terminate a run, if it is open, and log that."""
    args = chain, database.envelope.write(event), entry.to_json(database.envelope)
    payloads = entry.has_payload
    try:
        found = await call(database, _TERMINATE, *args, False, payloads=payloads, may_split=True)
    except LockTimeoutError:  # It may be only a parent or a child that is held.
        found = await call(database, _TERMINATE, *args, True, payloads=payloads)
    return ChangedRuns(runs_of(found[0], "accepted"), found[1])


async def lock_tasks(transaction: Database, chain: str, step: str) -> list[LockedTask]:
    """Lock the run's tasks that have this step number or name, so that no worker leases them."""
    return [LockedTask(*row) for row in await transaction.fetch(_LOCK_TASKS, chain, step)]


async def call_of(transaction: Database, task: LockedTask) -> e.ActivityScheduled:
    [(text,)] = await transaction.fetch(_CALL, task.key)
    return await loading.read(transaction, e.decode_scheduled, text)


async def retry_task(
    transaction: Database, chain: str, task: LockedTask, new: e.ActivityScheduled | None
) -> list[Notification]:
    text = None if new is None else await _text_for(transaction, chain, new)
    return await call_for_notifications(
        transaction, _RETRY_TASK, task.key, text, payloads=new is not None
    )


async def unread_messages(transaction: Database, chain: str) -> dict[int, e.Delivery]:
    """Return the messages in the run's inbox, by their numbers."""
    bodies = dict(await transaction.fetch(_UNREAD, chain))
    messages = await whole_runs.read_all(transaction, e.decode_delivery, list(bodies.values()))
    return dict(zip(bodies, messages, strict=True))


async def withdraw(transaction: Database, chain: str, number: int) -> None:
    """Keep an inbox entry from being delivered. Call `fence_out_turn` after the last one."""
    await transaction.fetch(_WITHDRAW, chain, number)


async def fence_out_turn(transaction: Database, chain: str) -> None:
    await transaction.fetch(_FENCE, chain)


async def set_start(transaction: Database, chain: str, start: e.Start) -> None:
    await transaction.fetch(_SET_START, chain, await _text_for(transaction, chain, start))


async def add_turn(transaction: Database, chain: str, event: e.Event) -> None:
    await transaction.fetch(_ADD_TURN, chain, await _text_for(transaction, chain, event))


async def reply(transaction: Database, chain: str, answer: e.Reply) -> list[Notification]:
    body = transaction.envelope.write(answer)
    return await call_for_notifications(transaction, _REPLY, chain, answer.id, body)


async def keep_signal(transaction: Database, chain: str, signal: e.SignalReceived) -> None:
    await transaction.fetch(_KEEP, chain, signal.id, await _text_for(transaction, chain, signal))


async def kept_signals(
    database: Database, chain: str, limit: int | None = None, *, redact: bool = False
) -> list[e.SignalReceived]:
    """Return the signals that operators have set aside, the oldest first."""
    bodies = [body for (body,) in await database.fetch(_KEPT, chain, limit)]
    if redact:
        kept = [database.envelope.show(e.decode_delivery, body) for body in bodies]
    else:
        kept = await whole_runs.read_all(database, e.decode_delivery, bodies)
    return [signal for signal in kept if isinstance(signal, e.SignalReceived)]


async def forget_signal(transaction: Database, chain: str, id: str) -> None:
    await transaction.fetch(_FORGET, chain, id)


async def deliver(
    transaction: Database, chain: str, signal: e.SignalReceived
) -> list[Notification]:
    body = await writing.write(transaction, signal)
    return await call_for_notifications(transaction, _DELIVER, chain, body)


async def _text_for(transaction: Database, chain: str, value: object) -> str:
    """Return the text to store for a value, and keep its blobs for as long as the run."""
    text = await writing.write(transaction, value)
    await transaction.fetch(_HOLD_BLOBS, chain, text)
    return text
