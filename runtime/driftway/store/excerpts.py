"""Reading a little of a history that may be long."""

from datetime import datetime

from msgspec import Struct

from driftway.model.limits import MIB
from driftway.store.database import Database
from driftway.store.reads import RunRow

_BYTES = 4 * MIB
_TURNS = """
SELECT seq, at, events, through FROM (
    SELECT *, octet_length(events) AS size,
           sum(octet_length(events)) OVER (ORDER BY seq {order} ROWS UNBOUNDED PRECEDING) AS through
    FROM (SELECT seq, at, events FROM driftway.history
          WHERE run_id = $1 AND seq BETWEEN $2 AND $3 AND ($4 = '' OR strpos(events, $4) > 0)
          ORDER BY seq {order} LIMIT $5) h
) sized WHERE through - size < $6 ORDER BY seq {order}
"""
_FORWARDS, _BACKWARDS = _TURNS.format(order="ASC"), _TURNS.format(order="DESC")


class TurnText(Struct, frozen=True, gc=False):
    number: int
    """From 1, within the run."""
    at: datetime
    events: str


class Excerpt(Struct, frozen=True):
    turns: list[TurnText]
    """In the order of reading."""
    cut: bool
    """A bound on turns or bytes ended it, so there may be more."""


async def read(
    database: Database,
    run: RunRow,
    start: int,
    limit: int,
    *,
    backwards: bool = False,
    having: str = "",
) -> Excerpt:
    """Turns from the turn `start` on whose text has `having`, which a payload may have too."""
    seq = min(run.base_seq + start, run.seq + 1)
    low, high = (run.base_seq + 1, min(seq, run.seq)) if backwards else (seq, run.seq)
    statement = _BACKWARDS if backwards else _FORWARDS
    rows = await database.fetch(statement, run.chain, low, high, having, limit, _BYTES)
    turns = [TurnText(seq - run.base_seq, at, events) for seq, at, events, _ in rows]
    more = bool(rows) and rows[-1][0] != (low if backwards else high)
    return Excerpt(turns, more and (len(rows) == limit or rows[-1][3] >= _BYTES))
