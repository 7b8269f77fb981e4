"""Read stored runs from Postgres a page at a time, and decode them for replay."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import islice

import msgspec
from msgspec.structs import replace

from driftway.definition import App
from driftway.model.blob_references import BlobError
from driftway.model.envelopes import PayloadEnvelope, SealedError
from driftway.model.errors import SchemaError
from driftway.model.events import Turn, decode_delivery, decode_events, decode_start
from driftway.model.exports import FORMAT, Export
from driftway.model.ids import run_id_of
from driftway.model.limits import MIB
from driftway.release.contracts.checker import ContractChecker
from driftway.release.findings import Problem
from driftway.release.lineage import Lineage
from driftway.store.blobs import whole_runs
from driftway.store.database import Database
from driftway.store.reads import builds, histories
from driftway.store.reads.histories import RunSelection, StoredRun
from driftway.store.writes import contracts, workers

_GROUP_BYTES = 16 * MIB

Progress = Callable[[int, int], None]
"""A callback that receives the number of runs done and the total."""


async def lineage_of(database: Database, types: Sequence[str]) -> Lineage:
    live = [
        fingerprint
        for worker in await workers.live(database)
        for fingerprint in worker.fingerprints
    ]
    return Lineage(
        await builds.definitions(database, types, lines=True),
        live,
        await contracts.read(database, types),
    )


async def contracts_of(database: Database, app: App, queues: Sequence[str] = ()) -> ContractChecker:
    stored = await contracts.read(database, list(app.workflows), list(app.activities))
    return ContractChecker(app, stored, queues)


def export_of(row: StoredRun, lineage: Lineage, envelope: PayloadEnvelope) -> Export:
    try:
        if row.error is not None:
            raise row.error
        return Export(
            format=FORMAT,
            workflow_id=row.workflow_id,
            run_id=run_id_of(row.id, row.generation),
            type=row.type,
            queue=row.queue,
            compatibility=row.marker or None,
            status=row.status,
            fingerprint=row.fingerprint,
            change_points=lineage.points(row.type, row.fingerprint),
            build_change_points=lineage.build_points(row.type, row.marker),
            start=None if row.start is None else envelope.read(decode_start, row.start, row.values),
            unread=[envelope.read(decode_delivery, body, row.values) for body in row.unread],
            turns=list(
                map(
                    Turn,
                    row.times,
                    [envelope.read(decode_events, text, row.values) for text in row.turns],
                )
            ),
        )
    except SealedError as error:
        raise SealedError(f"Run {row.workflow_id} cannot be replayed. {error}") from None
    except msgspec.DecodeError as error:
        raise SchemaError(
            f"This release cannot read the run {row.workflow_id}: {error}. Upgrade Driftway."
        ) from None


def unreadable(type: str, error: BlobError) -> Problem:
    cause = "A large payload is missing or corrupt, so this could not be checked."
    cure = "Restore the blob. Or reset or terminate the run, or create the schedule again."
    return Problem("unreadable blob", type, "", cause, cure, str(error).partition(". ")[0])


async def with_blobs(database: Database, rows: list[StoredRun]) -> AsyncIterator[list[StoredRun]]:
    """Yield the runs with their blobs loaded, in groups that are small enough to hold."""
    group: list[StoredRun] = []
    held = 0
    for row in rows:
        if sizes := whole_runs.sizes_in([row.start or "", *row.turns, *row.unread]):
            if held and held + sum(sizes.values()) > _GROUP_BYTES:
                yield group
                group, held = [], 0
            held += sum(sizes.values())
            try:
                row = replace(row, values=await whole_runs.load(database, sizes))
            except (BlobError, SealedError) as error:
                row = replace(row, error=error.with_traceback(None))
        group.append(row)
    yield group


async def pages(
    database: Database, selection: RunSelection, progress: Progress | None = None
) -> AsyncIterator[list[StoredRun]]:
    """Yield the selected runs in pages, prefetching the next page while the caller uses this one.

    Each run is read whole, from one snapshot.
    """
    ids, done = iter(selection), 0
    pending: list[str] = []

    async def read() -> tuple[list[StoredRun], int]:
        pending.extend(islice(ids, histories.PAGE_RUNS - len(pending)))
        if not pending:
            return [], 0
        rows, taken = await histories.read(database, pending)
        del pending[:taken]
        return rows, taken

    prefetch = asyncio.create_task(read())
    try:
        while True:
            if progress is not None:
                progress(done, len(selection))
            rows, taken = await prefetch
            if not taken:
                return
            prefetch, done = asyncio.create_task(read()), done + taken
            # Let the prefetch send its query before replay occupies the event loop.
            await asyncio.sleep(0.001)
            async for group in with_blobs(database, rows):
                yield group
    finally:
        prefetch.cancel()
