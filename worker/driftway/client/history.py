"""Read a run's whole history, to show it or to export it."""

import re

from driftway.client.views import HistoryEvent, utc_time
from driftway.model import events as e
from driftway.model.blob_references import BLOB_PREFIX
from driftway.model.contracts import contracts_in_force
from driftway.model.errors import UsageError
from driftway.model.exports import FORMAT, Export
from driftway.model.names import trim
from driftway.store.blobs import loading, whole_runs
from driftway.store.database import Database
from driftway.store.reads import builds, run_rows
from driftway.store.reads.run_rows import RunRow
from driftway.store.writes import contracts, workers


async def history_of(
    database: Database, run: RunRow, *, reveal: bool = False
) -> list[HistoryEvent]:
    """With `reveal`, the smaller of the payloads that are in blobs are loaded."""
    turns = await run_rows.history(database, run, redact=True)
    if reveal:
        events = await whole_runs.reveal(database, run.chain, [turn.events for turn in turns])
        turns = [e.Turn(turn.at, each) for turn, each in zip(turns, events, strict=True)]
    found: list[HistoryEvent] = []
    for number, turn in enumerate(turns, 1):
        at = utc_time(turn.at)
        found += [HistoryEvent(number, at, event) for event in turn.events]
    return found


async def blob_of(database: Database, run: RunRow, id: str) -> bytes:
    """Return the JSON in one of the run's blobs."""
    id = trim(id).lower().removeprefix(BLOB_PREFIX)
    if not re.fullmatch("[0-9a-f]{32}", id) or not await whole_runs.held_by(
        database, run.chain, [id]
    ):
        raise UsageError(
            f"The run {run.workflow_id} has no blob {id!r:.60}. Give the 32 characters that "
            "follow 'blob' in its history."
        )
    return (await loading.load(database, [id]))[id].data


async def export_of(database: Database, run: RunRow) -> Export:
    start = (await run_rows.bodies(database, run)).start if run.seq == run.base_seq else None
    turns = await run_rows.history(database, run)
    stored = await contracts.read(database, [run.type])
    in_force = contracts_in_force(stored, run.fingerprint, run.marker, [t.at for t in turns])
    return Export(
        format=FORMAT,
        workflow_id=run.workflow_id,
        run_id=run.run_id,
        type=run.type,
        queue=run.queue,
        compatibility=run.marker or None,
        status=run.status,
        fingerprint=run.fingerprint,
        change_points=await workers.change_points(database, run.type, run.fingerprint or ""),
        build_change_points=builds.points_of_build(
            await builds.definitions(database, [run.type]) if run.marker else (), run.marker
        ),
        start=None if start is None else await loading.read(database, e.decode_start, start),
        unread=await whole_runs.read_all(
            database, e.decode_delivery, await run_rows.unread(database, run, None)
        ),
        turns=turns,
        contracts=tuple(found for found in stored if found in in_force),
    )
