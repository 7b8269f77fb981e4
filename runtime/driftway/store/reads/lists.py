"""Lists of runs, the newest first, paged by key.

Most filters have no index, because each index on `runs` would slow every start and turn.
"""

import math
import time

from msgspec import Struct

from driftway.store.database import Database
from driftway.store.reads.attributes import Term
from driftway.store.reads.run_rows import COLUMNS, RunRow

FEW = 10_000
"""If an index leaves no more candidates than this, they are all read and sorted."""
STRIDE = 20_000
"""Otherwise the table is read backwards, this many runs at a time."""

_FIRST_KEY = "00000000-0000-0000-0000-000000000000"
_LAST_KEY = "ffffffff-ffff-ffff-ffff-ffffffffffff"
_STRIDE_END = """
SELECT id::text
FROM (SELECT id FROM driftway.runs WHERE id < $1 ORDER BY id DESC OFFSET $2 LIMIT 1) r
"""
_CONDITIONS = {
    "status": "status = ${0}",
    "type": "type = ${0}",
    "queue": "queue = ${0}",
    "marker": "marker = ${0}",
    "workflow_id": "workflow_id = ${0}",
    # A range, where LIKE would use the index only in a plan made for one prefix.
    "id_prefix": "workflow_id BETWEEN ${0} AND ${0} || repeat(chr(1114111), 255)",
}
# Each is implied by the status, and lets the list use a partial index.
_IMPLIED = {"running": "closed_at IS NULL", "blocked": "block IS NOT NULL"}


class Filter(Struct, frozen=True, kw_only=True):
    status: str | None = None
    type: str | None = None
    queue: str | None = None
    marker: str | None = None
    workflow_id: str | None = None
    id_prefix: str | None = None
    change_id: str | None = None
    version: int | None = None
    terms: tuple[Term, ...] = ()
    open: bool = False


class SearchResult(Struct, frozen=True):
    runs: list[RunRow]
    resume_at: str | None
    """The key to go on from. None if there is nothing older."""


class _Statement:
    """Only the conditions in use are written, so that each mix of them gets its own plan."""

    def __init__(self) -> None:
        self.args: list[object] = []

    def bind(self, text: str, *values: object) -> str:
        first = len(self.args) + 1
        self.args += values
        return text.format(*range(first, first + len(values)))

    def matching(self, by: Filter, *fields: str) -> list[str]:
        given = [field for field in fields if getattr(by, field) is not None]
        return [self.bind(_CONDITIONS[field], getattr(by, field)) for field in given]

    def having(self, term: Term) -> str:
        """The ids of one more than `FEW` of the runs whose attribute fits."""
        return self.bind(f"({term.runs} LIMIT {FEW + 1})", term.key, term.values)

    def candidates(self, by: Filter) -> str | None:
        """One more than `FEW` of the runs that an index allows, if one fits the filter."""
        if where := self.matching(by, "workflow_id", "id_prefix"):
            order = "workflow_id"
        elif by.status == "blocked":
            where, order = [_IMPLIED["blocked"], "status = 'blocked'"], "id"
        elif by.status == "running" or by.open:
            lane = self.matching(by, "queue", "marker") if by.queue else []
            where, order = [_IMPLIED["running"], *lane], "queue, marker, type"
        elif by.status is not None:
            where, order = ["closed_at IS NOT NULL"], "closed_at"
        else:
            return None
        where_all = " AND ".join(where)
        return f"(SELECT * FROM driftway.runs WHERE {where_all} ORDER BY {order} LIMIT {FEW + 1})"

    async def runs(
        self, database: Database, source: str, by: Filter, before: str | None, limit: int
    ) -> list[RunRow]:
        where = [_IMPLIED.get(by.status or "", "true"), *self.matching(by, *_CONDITIONS)]
        where += [self.bind(term.holds, term.key, term.values) for term in by.terms]
        if by.open:
            where.append("closed_at IS NULL")
        if before is not None:
            where.append(self.bind("r.id < ${}", before))
        if by.change_id is not None and by.version is not None:
            on_branch = "coalesce((versions ->> ${}::text)::numeric, -1) = ${}"
            where.append(self.bind(on_branch, by.change_id, by.version))
        elif by.change_id is not None:
            where.append(self.bind("versions ? ${}", by.change_id))
        order = self.bind("ORDER BY r.id DESC LIMIT ${}", limit)
        text = f"{COLUMNS} FROM {source} r WHERE {' AND '.join(where)} {order}"
        return [RunRow(*row) for row in await database.fetch(text, *self.args)]


async def page(database: Database, by: Filter, before: str | None, limit: int) -> list[RunRow]:
    """A full page, however much of the table that takes."""
    if by.terms or by.id_prefix:
        return (await search(database, by, before, limit, math.inf)).runs
    return await _Statement().runs(database, "driftway.runs", by, before, limit)


async def search(
    database: Database, by: Filter, before: str | None, limit: int, seconds: float
) -> SearchResult:
    """As much of a page as can be found in about `seconds`, and where to go on from."""
    give_up = time.monotonic() + seconds
    runs: list[RunRow] = []
    resume_at: str | None = before or _LAST_KEY
    for term in (*by.terms, None):
        statement = _Statement()
        if not (source := statement.having(term) if term else statement.candidates(by)):
            continue
        [(count,)] = await database.fetch(f"SELECT count(*) FROM {source} r", *statement.args)
        if count <= FEW:
            if term:
                source = f"(SELECT * FROM driftway.runs WHERE id = ANY (ARRAY{source}) OFFSET 0)"
            runs, resume_at = await statement.runs(database, source, by, before, limit + 1), None
            break
    while resume_at is not None and len(runs) <= limit:
        ends = await database.fetch(_STRIDE_END, resume_at, STRIDE - 1)
        end, statement = ends[0][0] if ends else None, _Statement()
        source = statement.bind(
            "(SELECT * FROM driftway.runs WHERE id >= ${} AND id < ${} ORDER BY id DESC OFFSET 0)",
            end or _FIRST_KEY,
            resume_at,
        )
        runs += await statement.runs(database, source, by, None, limit + 1 - len(runs))
        resume_at = end
        if time.monotonic() > give_up:
            break
    return SearchResult(runs[:limit], runs[limit - 1].key if len(runs) > limit else resume_at)
