"""The log of what operators did to runs. An entry commits together with its action."""

from collections.abc import Sequence
from datetime import datetime

import msgspec
from msgspec import Struct

from driftway.model.envelopes import PayloadEnvelope
from driftway.model.events import to_text
from driftway.store.database import Database


class Note(Struct, frozen=True):
    """The part of an entry that may hold users' data. A codec redacts fields with these names."""

    reason: str
    message: str


class NewEntry(Struct, frozen=True):
    request_id: str
    operator: str
    action: str
    summary: str
    note: Note

    @property
    def has_payload(self) -> bool:
        return bool(self.note.reason or self.note.message)

    def to_json(self, envelope: PayloadEnvelope) -> str:
        """Return the entry as the routine `log_action` takes it."""
        return to_text(msgspec.structs.asdict(self) | {"note": envelope.write(self.note)})


class Entry(Struct, frozen=True):
    at: datetime
    generation: int
    operator: str
    action: str
    summary: str
    note: Note


_decode_note = msgspec.json.Decoder(Note).decode

_RECORD = """
SELECT driftway.log_action(e.id, e.entry::json) FROM unnest($1::uuid[], $2::text[]) e (id, entry)
"""
_OF_RUN = """
SELECT at, generation, operator, action, summary, note FROM driftway.action_log
WHERE run_id = $1 ORDER BY at DESC LIMIT $2
"""
_OF_REQUEST = """
SELECT run_id::text, summary FROM driftway.action_log WHERE request_id = $1 AND action = $2
"""
_OF_REQUEST_AMONG = _OF_REQUEST + "AND run_id = ANY ($3)"


async def record(transaction: Database, entries: dict[str, NewEntry]) -> None:
    """Log one entry for each run."""
    texts = [entry.to_json(transaction.envelope) for entry in entries.values()]
    payloads = any(entry.has_payload for entry in entries.values())
    await transaction.fetch(_RECORD, list(entries), texts, payloads=payloads)


async def of_run(database: Database, chain: str, limit: int) -> list[Entry]:
    """Return the latest entries of all of a chain's generations, the newest first."""
    show = database.envelope.show
    return [
        Entry(at, generation, operator, action, summary, show(_decode_note, note))
        for at, generation, operator, action, summary, note in await database.fetch(
            _OF_RUN, chain, limit
        )
    ]


async def of_request(
    database: Database, request_id: str, action: str, among: Sequence[str] | None = None
) -> dict[str, str]:
    """Return the runs on which a request has acted, each with its entry's summary."""
    if among is None:
        return dict(await database.fetch(_OF_REQUEST, request_id, action))
    return dict(await database.fetch(_OF_REQUEST_AMONG, request_id, action, among))
