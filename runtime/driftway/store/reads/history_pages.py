"""Reading a little of a history that may be long."""

import asyncio
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import msgspec
from msgspec import Raw, Struct

from driftway.model.envelopes import SealedError
from driftway.model.events import decode_events, to_text
from driftway.model.limits import MIB
from driftway.store.database import Database
from driftway.store.reads.run_rows import RunRow

BATCH_BYTES = 4 * MIB
"""An excerpt ends with the turn that takes it past this."""

# A turn that is over the bound by itself comes with no text, and is not searched.
_TURNS = """
SELECT seq, at, size, CASE WHEN size <= $6 THEN events END FROM (
    SELECT *, coalesce(sum(size) FILTER (WHERE size <= $6) OVER earlier, 0) AS before
    FROM (SELECT seq, at, events, octet_length(events) AS size FROM driftway.history
          WHERE run_id = $1 AND seq BETWEEN $2 AND $3
            AND CASE WHEN $4 = '' OR octet_length(events) > $6 THEN true
                     ELSE strpos(events, $4) > 0 END
          ORDER BY seq {order} LIMIT $5) h
    WINDOW earlier AS (ORDER BY seq {order} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
) sized WHERE before < $6 ORDER BY seq {order}
"""
_FORWARDS, _BACKWARDS = _TURNS.format(order="ASC"), _TURNS.format(order="DESC")
_ONE = "SELECT at, events FROM driftway.history WHERE run_id = $1 AND seq = $2"

_split = msgspec.json.Decoder(list[Raw]).decode


@dataclass(frozen=True)
class TurnText:
    number: int
    """From 1, within the run."""
    at: datetime
    events: str

    @cached_property
    def parts(self) -> list[Raw]:
        return _split(self.events)


class TurnBatch(Struct, frozen=True):
    turns: list[TurnText]
    """In the order of reading."""
    truncated: bool
    """A bound on turns or bytes ended it, so there may be more."""


class HistoryReader:
    """For the reads of one page. They share a fan-out's turn, which is slow to decompress."""

    def __init__(self, database: Database, run: RunRow) -> None:
        self.database = database
        self.run = run
        self._large: TurnText | None = None
        self._fetching = asyncio.Lock()

    async def read(
        self, start: int, limit: int, *, backwards: bool = False, containing: str = ""
    ) -> TurnBatch:
        """Read up to `limit` turns from the turn `start` whose JSON contains the given text."""
        run, turns, bytes_left = self.run, list[TurnText](), BATCH_BYTES
        seq = min(run.base_seq + start, run.seq + 1)
        while True:
            low, high = (run.base_seq + 1, min(seq, run.seq)) if backwards else (seq, run.seq)
            args = (run.chain, low, high, containing, limit, BATCH_BYTES)
            rows = await self.database.fetch(_BACKWARDS if backwards else _FORWARDS, *args)
            for seq, at, size, text in rows:
                turn = self._turn(seq, at, text) if text else await self._whole(seq)
                if turn is not None and containing in turn.events:
                    turns.append(turn)
                    bytes_left -= size
                    if len(turns) == limit or bytes_left <= 0:
                        return TurnBatch(turns, seq != (low if backwards else high))
            if len(rows) < limit:
                return TurnBatch(turns, False)
            seq += -1 if backwards else 1

    def _turn(self, seq: int, at: datetime, text: str) -> TurnText:
        seals = self.database.seals
        try:
            text = seals.open(text)
        except SealedError:
            text = to_text(seals.show(decode_events, text))
        return TurnText(seq - self.run.base_seq, at, text)

    async def _whole(self, seq: int) -> TurnText | None:
        """None if the run has just been pruned."""
        number = seq - self.run.base_seq
        async with self._fetching:
            if self._large is None or self._large.number != number:
                rows = await self.database.fetch(_ONE, self.run.chain, seq)
                self._large = self._turn(seq, *rows[0]) if rows else None
            return self._large
