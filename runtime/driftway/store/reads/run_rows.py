"""Read one run: its row, history, tasks, children and inbox. Nothing here takes a lock."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from driftway.model.events import Turn, decode_events
from driftway.model.ids import run_id_of
from driftway.model.status import Status
from driftway.store.blobs import whole_runs
from driftway.store.database import Database
from driftway.store.reads.attributes import ATTRIBUTES_OF_RUN
from driftway.store.reads.task_states import HELD


class RunRow(Struct, frozen=True):
    """One generation of a run, without the columns that may be large."""

    key: str
    """The row's own id, by which lists are ordered and paged."""
    chain: str
    """The id that all generations of a continue-as-new chain share."""
    generation: int
    workflow_id: str
    type: str
    queue: str
    marker: str
    status: Status
    fingerprint: str | None
    parent_id: str | None
    started_at: datetime
    closed_at: datetime | None
    deadline: datetime | None
    base_seq: int
    """The sequence number before this generation's first turn."""
    seq: int
    """The sequence number of its last turn."""
    sent: int
    versions: str | None
    parent: str | None
    """The parent's chain."""
    parent_generation: int | None
    parent_step: int | None
    delayed: bool
    attributes: str | None
    priority: int
    limit_key: str | None
    held: bool
    """It has not begun, and its limit key has as many runs open as it may."""
    paused: bool = False

    @property
    def run_id(self) -> str:
        return run_id_of(self.chain, self.generation)


class RunBodies(Struct, frozen=True):
    """The columns of a run's row that may be large."""

    start: str | None
    outcome: str | None
    block: str | None


class RunStatus(Struct, frozen=True, gc=False):
    """What a waiting client needs to know about a run, or about one of its updates."""

    run: str
    message_id: str | None
    status: Status | None
    """None if the run has been pruned."""
    outcome: str | None
    block: str | None
    reply: str | None
    handler_started: bool


class UpdateRow(Struct, frozen=True):
    run: str
    name: str | None
    """The handler's name. None if the run has no such update, and empty if it was not stored."""
    reply: str | None


class TaskRow(Struct, frozen=True):
    """An activity that has been scheduled and has not finished."""

    step: int
    name: str
    queue: str
    attempt: int
    crashes: int
    worker: str | None
    due_at: datetime | None
    """None while a worker is running it."""
    cancelled: bool
    failure: str | None
    quarantined: bool
    """It crashes the workers that run it. `failure` has the details."""
    limit_key: str | None
    limited: bool
    """It is due, but its queue's limits have no free permit for it."""
    completes_async: bool
    """Its function has returned, and it waits to be completed by its token."""
    times_out_at: datetime | None
    """When the wait for async completion times out."""
    marker: str
    progress: str | None
    """Its last stored heartbeat progress."""
    priority: int
    paused: bool


COLUMNS = f"""
SELECT r.id::text, coalesce(r.chain, r.id)::text, generation, workflow_id, type,
       driftway.own_queue(queue), marker, status, fingerprint, parent_workflow_id, started_at,
       closed_at, deadline, base_seq, seq, sent, versions::text, parent::text,
       parent_generation, parent_step,
       CASE WHEN start IS NULL OR closed_at IS NOT NULL THEN false
            ELSE started_at > driftway.now() END, {ATTRIBUTES_OF_RUN}, priority,
       nullif(limit_key, ''),
       CASE WHEN driftway.awaits_admission(
                queue, limit_key, start IS NOT NULL AND closed_at IS NULL, generation, admitted)
            THEN driftway.room_for_runs(queue, limit_key) = 0 ELSE false END,
       driftway.is_paused(queue) AND closed_at IS NULL
"""
_RUN = COLUMNS + "FROM driftway.runs r "
_FIND = _RUN + "WHERE r.id = (SELECT coalesce($2, driftway.latest_run($1)))"
_FIND_ARCHIVED = _RUN + "WHERE workflow_id = $1 AND coalesce(chain, r.id) = $2 AND generation = $3"
_ALL_RUNS = _RUN + "ORDER BY started_at, generation"
_CHILDREN = f"""
{COLUMNS} FROM (SELECT * FROM driftway.runs WHERE parent = $1 AND parent_generation = $2
                ORDER BY closed_at IS NOT NULL, parent_step LIMIT $3) r
ORDER BY closed_at IS NOT NULL, parent_step
"""
_OF_PARENT = "FROM driftway.runs WHERE parent = $1 AND parent_generation = $2 AND chain IS NULL"
_BY_ATTENTION = """array_position(
    ARRAY['failed', 'timed_out', 'blocked', 'terminated', 'running', 'cancelled'], status::text),
    parent_step"""
_CHILDREN_BY_ATTENTION = f"""
{COLUMNS} FROM (SELECT * {_OF_PARENT} AND ($5::text[] IS NULL OR workflow_id = ANY ($5))
                ORDER BY {_BY_ATTENTION} LIMIT $3 OFFSET $4) r
ORDER BY {_BY_ATTENTION}
"""
_CHILD_COUNTS = f"SELECT status, count(*) {_OF_PARENT} GROUP BY status ORDER BY 2, 1"
_BODIES = "SELECT start, outcome, block FROM driftway.runs WHERE id = $1"
_STATUSES = "SELECT * FROM driftway.poll_results($1, $2)"
_UPDATE = """
SELECT r.id::text,
       CASE WHEN x.watcher IS NOT NULL THEN coalesce(substring(x.handler FROM ' (.*)'), '') END,
       x.reply
FROM driftway.runs r LEFT JOIN driftway.receipts x ON x.run_id = r.id AND x.message_id = $3
WHERE r.id = (SELECT coalesce($2, driftway.latest_run($1)))
"""
_HISTORY = """
SELECT driftway.epoch_seconds(at), events FROM driftway.history
WHERE run_id = $1 AND seq > $2 AND seq <= $3 ORDER BY seq
"""
_TASKS = f"""
SELECT step, name, driftway.own_queue(queue), attempt, crashes,
       (SELECT w.name FROM driftway.workers w WHERE w.id = t.worker), due_at, cancelled, failure,
       fatal IS NOT NULL, nullif(driftway.base_key(limit_key), ''),
       {HELD},
       lapses_at IS NOT NULL,
       CASE WHEN lapses_at IS NOT NULL THEN nullif(least(lapses_at, deadline), 'infinity') END,
       marker, progress, priority, driftway.is_paused(queue)
FROM driftway.tasks t WHERE key > $1 AND key < $1 || '~' AND generation = $2 ORDER BY step LIMIT $3
"""
_QUEUED_ACTIVITIES = """
SELECT DISTINCT driftway.own_queue(queue), marker, name FROM driftway.tasks
WHERE key > $1 AND key < $1 || '~' AND generation = $2
  AND due_at IS NOT NULL AND fatal IS NULL AND lapses_at IS NULL
"""
_INBOX = """
SELECT body FROM driftway.inbox WHERE run_id = $1 AND generation IS NULL ORDER BY n LIMIT $2
"""
_LAST_LOADED = """
SELECT fingerprint FROM driftway.definitions WHERE type = $1 ORDER BY loaded_at DESC LIMIT 1
"""


async def find(
    database: Database, workflow_id: str, chain: str | None, *, to_query: bool = False
) -> RunRow | None:
    """Return the last generation of `chain`, or by default of the workflow id's latest chain.

    With `to_query`, raise `SealedError` if this process lacks a required payload codec. A query's
    payloads travel through Redis, so this is the only statement that can refuse it.
    """
    rows = await database.fetch(_FIND, workflow_id, chain, payloads=to_query)
    return RunRow(*rows[0]) if rows else None


async def find_archived(
    database: Database, workflow_id: str, chain: str, generation: int
) -> RunRow | None:
    """Return an earlier generation of a chain."""
    rows = await database.fetch(_FIND_ARCHIVED, workflow_id, chain, generation)
    return RunRow(*rows[0]) if rows else None


async def all_runs(database: Database) -> list[RunRow]:
    """Return every generation of every run, oldest first. It is unbounded, for the test kit."""
    return [RunRow(*row) for row in await database.fetch(_ALL_RUNS)]


async def bodies(database: Database, run: RunRow) -> RunBodies:
    [row] = await database.fetch(_BODIES, run.key)
    return RunBodies(*row)


async def statuses(
    database: Database, runs: Sequence[str], message_ids: Sequence[str | None]
) -> list[RunStatus]:
    """Return the status of each run that has closed, is blocked, or has accepted its update."""
    return [RunStatus(*row) for row in await database.fetch(_STATUSES, runs, message_ids)]


async def find_update(
    database: Database, workflow_id: str, chain: str | None, message_id: str
) -> UpdateRow | None:
    """Look for an update in `chain`, or the workflow id's latest run. None if there is no run."""
    rows = await database.fetch(_UPDATE, workflow_id, chain, message_id)
    return UpdateRow(*rows[0]) if rows else None


async def history(database: Database, run: RunRow, *, redact: bool = False) -> list[Turn]:
    """Return the run's turns. With `redact`, payloads that cannot be read are placeholders."""
    rows = await database.fetch(_HISTORY, run.chain, run.base_seq, run.seq)
    if redact:
        return [Turn(at, database.envelope.show(decode_events, events)) for at, events in rows]
    events = await whole_runs.read_all(database, decode_events, [text for _, text in rows])
    return list(map(Turn, [at for at, _ in rows], events))


async def history_by_reference(database: Database, run: RunRow) -> list[Turn]:
    """Return the run's turns without loading a blob. See `PayloadEnvelope.read_references`."""
    rows = await database.fetch(_HISTORY, run.chain, run.base_seq, run.seq)
    return [Turn(at, database.envelope.read_references(decode_events, text)) for at, text in rows]


async def tasks(database: Database, run: RunRow, limit: int | None = None) -> list[TaskRow]:
    return [TaskRow(*row) for row in await database.fetch(_TASKS, run.chain, run.generation, limit)]


async def queued_activities(database: Database, run: RunRow) -> list[tuple[str, str, str]]:
    """Return each distinct queue, marker and name of the run's activities that need a worker."""
    rows = await database.fetch(_QUEUED_ACTIVITIES, run.chain, run.generation)
    return [(queue, marker, name) for queue, marker, name in rows]


async def children(database: Database, run: RunRow, limit: int) -> list[RunRow]:
    """Return the run's children, the open ones first."""
    rows = await database.fetch(_CHILDREN, run.chain, run.generation, limit)
    return [RunRow(*row) for row in rows]


async def children_by_attention(
    database: Database, run: RunRow, limit: int, offset: int, ids: Sequence[str] | None
) -> list[RunRow]:
    """Return each child's last generation: first those in trouble, and last the completed ones."""
    rows = await database.fetch(
        _CHILDREN_BY_ATTENTION, run.chain, run.generation, limit, offset, ids
    )
    return [RunRow(*row) for row in rows]


async def child_counts(database: Database, run: RunRow) -> dict[Status, int]:
    rows = await database.fetch(_CHILD_COUNTS, run.chain, run.generation)
    return {row[0]: row[1] for row in rows}


async def unread(database: Database, run: RunRow, limit: int | None) -> list[str]:
    """Return the messages in the run's inbox, oldest first."""
    return [body for (body,) in await database.fetch(_INBOX, run.key, limit)]


async def last_loaded_fingerprint(database: Database, type: str) -> str | None:
    rows = await database.fetch(_LAST_LOADED, type)
    return rows[0][0] if rows else None
