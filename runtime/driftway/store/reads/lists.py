"""List runs, the newest first, with keyset pagination.

Most filters have no index, because each index on `runs` would slow every start and turn.
"""

import math
import time
from datetime import datetime

from msgspec import Struct

from driftway.store.constants import CRASH_THRESHOLD
from driftway.store.database import Database
from driftway.store.reads import task_states
from driftway.store.reads.attributes import AttributeCondition
from driftway.store.reads.run_rows import COLUMNS, RunRow

MAX_CANDIDATES = 10_000
"""If an index narrows a search to this many runs or fewer, they are all read and sorted."""
SCAN_BATCH = 20_000
"""Otherwise the table is scanned from newest to oldest, this many runs at a time."""
_TASKS_PER_CANDIDATE = 5
"""One run may have many tasks, so a search by tasks reads this many times more index entries."""
_TASK_SCAN_DIVISOR = 4
"""A batch is this many times smaller if the tasks of each of its runs must be looked up."""

_FIRST_KEY = "00000000-0000-0000-0000-000000000000"
_LAST_KEY = "ffffffff-ffff-ffff-ffff-ffffffffffff"
_SCAN_BATCH_END = """
SELECT id::text
FROM (SELECT id FROM driftway.runs WHERE id < $1 ORDER BY id DESC OFFSET $2 LIMIT 1) r
"""
_CURSOR_CLOSED_AT = "(SELECT coalesce(closed_at, 'infinity') FROM driftway.runs WHERE id = ${})"
_CONDITIONS = {
    "status": "status = ${0}",
    "type": "type = ${0}",
    "queue": "queue IN (${0}, driftway.paused_queue(${0}))",
    "marker": "marker = ${0}",
    "paused": "(driftway.is_paused(queue) AND closed_at IS NULL) = ${0}",
    "workflow_id": "workflow_id = ${0}",
    "fingerprint": "coalesce(fingerprint, '') = ${0}",
    "started_after": "started_at >= ${0}",
    # A range, because LIKE uses the index only when the plan is made for one specific prefix.
    "id_prefix": "workflow_id BETWEEN ${0} AND ${0} || repeat(chr(1114111), 255)",
}
_TASK_CONDITIONS = {
    "activity": "t.name = ${0}",
    "activity_queue": "t.queue IN (${0}, driftway.paused_queue(${0}))",
    "activity_state": task_states.STATE.replace("{", "{{").replace("}", "}}") + " = ${0}",
}
_HAS_TASK = """(r.closed_at IS NULL AND EXISTS (
    SELECT FROM driftway.tasks t
    WHERE t.key > r.id::text AND t.key < r.id::text || '~' AND {} OFFSET 0))"""
# As in driftway.demand: new work is due only after its delivery grace.
_DUE = "due_at <= (SELECT driftway.now() + driftway.delivery_grace())"
_RUNS = "SELECT id FROM driftway.runs WHERE {}"
# The due time is the last key of its index, so the sleeping runs are skipped type by type.
_DUE_RUNS = """
SELECT due.id
FROM (SELECT DISTINCT queue, marker, name FROM driftway.demand(_most => 1)) d, LATERAL (
    SELECT id FROM driftway.runs
    WHERE queue = d.queue AND marker = d.marker AND type = d.name AND {} OFFSET 0) due"""
_RUN_IS_SERVED = task_states.served("r", "type", "workflows || activities")
# For each state of a task, a condition that it implies and that has a partial index.
_LEASED, _WAITING = "worker IS NOT NULL", "worker IS NULL"
_IMPLIED_BY_STATE = {
    "running": _LEASED,
    "cancelling": _LEASED,
    "set aside": f"crashes >= {CRASH_THRESHOLD}",
    "to be completed from outside": "lapses_at IS NOT NULL",
}
# Redundant conditions, implied by the status, that let Postgres use a partial index.
_IMPLIED = {"running": "closed_at IS NULL", "blocked": "block IS NOT NULL"}
# A run with no version marker counts as version -1, but only if its workflow has had the change.
_TYPE_HAS_CHANGE = """(versions ? ${0} OR type = ANY (ARRAY(
    SELECT d.type FROM driftway.definitions d WHERE d.change_points::jsonb ? ${0})))"""

# A run whose own code has the change records a version there. One that began on other code may
# have passed that place before the change was made, which only a replay can show.
_UNRECORDED = f"NOT coalesce(versions ? ${{0}}, false) AND {_TYPE_HAS_CHANGE} IS TRUE"
_BEGAN_WITH_CHANGE = """(fingerprint IS NULL OR fingerprint = ANY (ARRAY(
    SELECT d.fingerprint FROM driftway.definitions d WHERE d.change_points::jsonb ? ${0})))"""
_REACHED = {
    "yes": "versions ? ${0}",
    "no": f"{_UNRECORDED} AND {_BEGAN_WITH_CHANGE}",
    "unknown": f"{_UNRECORDED} AND NOT {_BEGAN_WITH_CHANGE}",
}


class RunFilter(Struct, frozen=True, kw_only=True):
    status: str | None = None
    type: str | None = None
    queue: str | None = None
    marker: str | None = None
    paused: bool | None = None
    workflow_id: str | None = None
    id_prefix: str | None = None
    change_id: str | None = None
    version: int | None = None
    reached: str | None = None
    attributes: tuple[AttributeCondition, ...] = ()
    open: bool = False
    fingerprint: str | None = None
    """Empty for the runs that have had no turn."""
    started_after: datetime | None = None
    activity: str | None = None
    activity_queue: str | None = None
    activity_state: str | None = None
    backlog: bool = False
    unserved: bool = False

    @property
    def by_activity(self) -> bool:
        """Whether a run must have a matching task. `marker` then applies to that task."""
        return any(getattr(self, field) is not None for field in _TASK_CONDITIONS)

    @property
    def by_waiting_work(self) -> bool:
        """Whether a run or one of its tasks must wait. `queue` and `marker` then apply to that."""
        return self.backlog or self.unserved


class SearchResult(Struct, frozen=True):
    runs: list[RunRow]
    resume_at: str | None
    """The key from which to continue the search, or None if there are no older runs."""


class _QueryBuilder:
    """Builds a query from only the filters in use, so that each combination has its own plan."""

    def __init__(self) -> None:
        self.args: list[object] = []

    def bind(self, text: str, *values: object) -> str:
        """Add parameters, and put their numbers in place of the braces in `text`."""
        first = len(self.args) + 1
        self.args += values
        return text.format(*range(first, first + len(values)))

    def matching(self, by: RunFilter, *fields: str) -> list[str]:
        given = [field for field in fields if getattr(by, field) is not None]
        return [self.bind(_CONDITIONS[field], getattr(by, field)) for field in given]

    def candidates_with(self, condition: AttributeCondition) -> str:
        """Return a subquery for up to `MAX_CANDIDATES + 1` ids of runs whose attribute matches."""
        return self.bind(
            f"({condition.matching_ids_sql} LIMIT {MAX_CANDIDATES + 1})",
            condition.key,
            condition.values,
        )

    def candidates(self, by: RunFilter) -> str | None:
        """Return an indexed subquery for up to `MAX_CANDIDATES + 1` runs, if an index applies."""
        if where := self.matching(by, "id_prefix"):
            order = "workflow_id"
        elif by.paused:
            where, order = [_IMPLIED["running"], "driftway.is_paused(queue)"], "queue, marker, type"
        elif by.status == "blocked":
            where, order = [_IMPLIED["blocked"], "status = 'blocked'"], "id"
        elif by.status == "running" or by.open:
            routing = self.matching(by, "queue", "marker", "type")
            where, order = [_IMPLIED["running"], *routing], "queue, marker, type"
        elif by.status is not None:
            where, order = ["closed_at IS NOT NULL"], "closed_at"
        else:
            return None
        where_all = " AND ".join(where)
        limit = MAX_CANDIDATES + 1
        return f"(SELECT * FROM driftway.runs WHERE {where_all} ORDER BY {order} LIMIT {limit})"

    def candidate_ids(self, by: RunFilter) -> str | None:
        """Return an indexed subquery for run ids, with repeats, if the filter concerns tasks."""
        if not (by.by_activity or by.by_waiting_work):
            return None
        task, run = self.matching(by, "marker"), None
        if by.by_waiting_work:
            task += [*self.matching(by, "queue"), *([_DUE] if by.backlog else [])]
            run = " AND ".join([_IMPLIED["running"], *task])
        task += self._matching_task(by, "activity", "activity_queue")
        if by.activity_state is None:
            indexes = [_WAITING, _LEASED]
        else:
            indexes = [_IMPLIED_BY_STATE.get(by.activity_state, _WAITING)]
        ids = [
            f"SELECT run_id FROM driftway.tasks t WHERE {' AND '.join([index, *task])}"
            for index in indexes
        ]
        if run:
            ids.append((_DUE_RUNS if by.backlog else _RUNS).format(run))
        return f"({' UNION ALL '.join(ids)} LIMIT {MAX_CANDIDATES * _TASKS_PER_CANDIDATE + 1})"

    def _matching_task(self, by: RunFilter, *fields: str) -> list[str]:
        given = [field for field in fields if getattr(by, field) is not None]
        return [self.bind(_TASK_CONDITIONS[field], getattr(by, field)) for field in given]

    def _conditions(self, by: RunFilter) -> list[str]:
        """Return the conditions on a run's own columns and on its tasks."""
        where, of_work = [], set[str]()
        if by.by_activity:
            of_work.add("marker")
            task = self._matching_task(by, *_TASK_CONDITIONS) + self.matching(by, "marker")
            where.append(_HAS_TASK.format(" AND ".join(task)))
        if by.by_waiting_work:
            of_work |= {"queue", "marker"}
            either = self.matching(by, "queue", "marker")
            if by.backlog:
                either += [_DUE, "NOT driftway.is_paused(queue)"]
            run, task = ["closed_at IS NULL", *either], list(either)
            if by.backlog:
                task += [_WAITING, f"NOT {task_states.HELD}"]
            if by.unserved:
                run.append(f"NOT {_RUN_IS_SERVED}")
                task.append(f"NOT {task_states.SERVED}")
            where.append(f"({' AND '.join(run)} OR {_HAS_TASK.format(' AND '.join(task))})")
        return where + self.matching(by, *(name for name in _CONDITIONS if name not in of_work))

    async def runs(
        self, database: Database, source: str, by: RunFilter, before: str | None, limit: int
    ) -> list[RunRow]:
        where = [_IMPLIED.get(by.status or "", "true"), *self._conditions(by)]
        where += [
            self.bind(condition.matches_run_sql, condition.key, condition.values)
            for condition in by.attributes
        ]
        if by.open:
            where.append("closed_at IS NULL")
        # Continue-as-new keeps the row and archives a copy, so a chain's latest run has its oldest
        # key. The runs of one workflow id never overlap, so their closing times order them.
        key, at_cursor = ("closed_at", _CURSOR_CLOSED_AT) if by.workflow_id else ("r.id", "${}")
        if before is not None:
            where.append(self.bind(f"{key} < {at_cursor}", before))
        if by.reached is not None:
            where.append(self.bind(_REACHED[by.reached], by.change_id))
        if by.change_id is not None and by.version is not None:
            on_branch = "coalesce((versions ->> ${}::text)::numeric, -1) = ${}"
            where.append(self.bind(on_branch, by.change_id, by.version))
            where.append(self.bind(_TYPE_HAS_CHANGE, by.change_id))
        elif by.change_id is not None and by.reached is None:
            where.append(self.bind("versions ? ${}", by.change_id))
        order = self.bind(f"ORDER BY {key} DESC LIMIT ${{}}", limit)
        text = f"{COLUMNS} FROM {source} r WHERE {' AND '.join(where)} {order}"
        return [RunRow(*row) for row in await database.fetch(text, *self.args)]


async def page(database: Database, by: RunFilter, before: str | None, limit: int) -> list[RunRow]:
    """Return a full page of runs, however much of the table must be scanned for it."""
    if by.attributes or by.id_prefix or by.by_activity or by.by_waiting_work:
        return (await search(database, by, before, limit, math.inf)).runs
    return await _QueryBuilder().runs(database, "driftway.runs", by, before, limit)


async def search(
    database: Database, by: RunFilter, before: str | None, limit: int, seconds: float
) -> SearchResult:
    """Return as much of a page as can be found in about `seconds`, and where to continue."""
    if by.workflow_id:
        found = await _QueryBuilder().runs(database, "driftway.runs", by, before, limit + 1)
        return SearchResult(found[:limit], found[limit - 1].key if found[limit:] else None)
    deadline = time.monotonic() + seconds
    runs: list[RunRow] = []
    resume_at: str | None = before or _LAST_KEY
    by_tasks = by.by_activity or by.by_waiting_work
    for condition in (*by.attributes, None):
        statement = _QueryBuilder()
        ids = statement.candidates_with(condition) if condition else statement.candidate_ids(by)
        if not (source := ids or statement.candidates(by)):
            continue
        counting = f"SELECT count(*), count({'DISTINCT id' if ids else '*'}) FROM {source} r (id)"
        [(rows, count)] = await database.fetch(counting, *statement.args)
        if count <= MAX_CANDIDATES and rows <= MAX_CANDIDATES * _TASKS_PER_CANDIDATE:
            if ids:
                source = f"(SELECT * FROM driftway.runs WHERE id = ANY (ARRAY{source}) OFFSET 0)"
            runs, resume_at = await statement.runs(database, source, by, before, limit + 1), None
            break
    batch = math.ceil(SCAN_BATCH / _TASK_SCAN_DIVISOR) if by_tasks else SCAN_BATCH
    while resume_at is not None and len(runs) <= limit:
        ends = await database.fetch(_SCAN_BATCH_END, resume_at, batch - 1)
        end, statement = ends[0][0] if ends else None, _QueryBuilder()
        source = statement.bind(
            "(SELECT * FROM driftway.runs WHERE id >= ${} AND id < ${} ORDER BY id DESC OFFSET 0)",
            end or _FIRST_KEY,
            resume_at,
        )
        runs += await statement.runs(database, source, by, None, limit + 1 - len(runs))
        resume_at = end
        if time.monotonic() > deadline:
            break
    return SearchResult(runs[:limit], runs[limit - 1].key if len(runs) > limit else resume_at)
