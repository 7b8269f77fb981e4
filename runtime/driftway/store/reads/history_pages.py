"""Read a bounded number of turns from a history that may be very long."""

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
"""A batch ends with the turn that takes it past this size."""

# A turn that exceeds the byte limit by itself is returned without its text and is not searched
# here. The reader fetches it separately, once.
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
_ONE_TURN = "SELECT at, events FROM driftway.history WHERE run_id = $1 AND seq = $2"

_split = msgspec.json.Decoder(list[Raw]).decode


@dataclass(frozen=True)
class TurnText:
    """One turn, with its events still as JSON text."""

    number: int
    """The turn's number within the run, from 1."""
    at: datetime
    events: str

    @cached_property
    def parts(self) -> list[Raw]:
        """The JSON of each event."""
        return _split(self.events)


class TurnBatch(Struct, frozen=True):
    turns: list[TurnText]
    """Oldest first, or newest first if they were read backwards."""
    truncated: bool
    """Whether the limit on turns or bytes ended the batch, so that more turns may match."""


class HistoryReader:
    """Reads batches of one run's turns, for one `describe` or one `RunSnapshot`.

    It caches the last oversized turn, such as that of a large fan-out, because several reads often
    need it and Postgres is slow to decompress it.
    """

    def __init__(self, database: Database, run: RunRow) -> None:
        self.database = database
        self.run = run
        self._large_turn: TurnText | None = None
        self._fetching = asyncio.Lock()

    async def read(
        self, start: int, limit: int, *, backwards: bool = False, containing: str = ""
    ) -> TurnBatch:
        """Read up to `limit` turns, from the turn `start` on, whose JSON has the text `containing`.

        The text may also occur inside a payload, so the caller must check the events.
        """
        run, turns, bytes_left = self.run, list[TurnText](), BATCH_BYTES
        seq = min(run.base_seq + start, run.seq + 1)
        while True:
            low, high = (run.base_seq + 1, min(seq, run.seq)) if backwards else (seq, run.seq)
            args = (run.chain, low, high, containing, limit, BATCH_BYTES)
            rows = await self.database.fetch(_BACKWARDS if backwards else _FORWARDS, *args)
            for seq, at, size, text in rows:
                turn = self._turn(seq, at, text) if text else await self._read_large_turn(seq)
                if turn is not None and containing in turn.events:
                    turns.append(turn)
                    bytes_left -= size
                    if len(turns) == limit or bytes_left <= 0:
                        return TurnBatch(turns, seq != (low if backwards else high))
            if len(rows) < limit:
                return TurnBatch(turns, False)
            seq += -1 if backwards else 1

    def _turn(self, seq: int, at: datetime, text: str) -> TurnText:
        envelope = self.database.envelope
        try:
            text = envelope.open(text)
        except SealedError:
            text = to_text(envelope.show(decode_events, text))
        return TurnText(seq - self.run.base_seq, at, text)

    async def _read_large_turn(self, seq: int) -> TurnText | None:
        """Return None if the run has been pruned in the meantime."""
        number = seq - self.run.base_seq
        async with self._fetching:
            if self._large_turn is None or self._large_turn.number != number:
                rows = await self.database.fetch(_ONE_TURN, self.run.chain, seq)
                self._large_turn = self._turn(seq, *rows[0]) if rows else None
            return self._large_turn
