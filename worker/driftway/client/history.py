"""Read a run's whole history, to show it or to export it."""

from driftway.client.views import HistoryEvent, utc_time
from driftway.model import events as e
from driftway.model.contracts import contracts_in_force
from driftway.model.exports import FORMAT, Export
from driftway.store.blobs import loading
from driftway.store.database import Database
from driftway.store.reads import builds, run_rows
from driftway.store.reads.run_rows import RunRow
from driftway.store.writes import contracts, workers


async def history_of(database: Database, run: RunRow) -> list[HistoryEvent]:
    found: list[HistoryEvent] = []
    for number, turn in enumerate(await run_rows.history(database, run, redact=True), 1):
        at = utc_time(turn.at)
        found += [HistoryEvent(number, at, event) for event in turn.events]
    return found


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
        unread=await loading.read_all(
            database, e.decode_delivery, await run_rows.unread(database, run, None)
        ),
        turns=turns,
        contracts=tuple(found for found in stored if found in in_force),
    )
