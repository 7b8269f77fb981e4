"""The contracts that workers have loaded."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from driftway.model.contracts import Contract, StoredContract
from driftway.model.events import to_text
from driftway.store.database import Database

if TYPE_CHECKING:
    from driftway.definition import App

_STORE = """
INSERT INTO driftway.contracts
    (kind, name, fingerprint, digest, contract, queue, marker, first_loaded_at, loaded_at)
SELECT *, $7, driftway.now(), driftway.now()
FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[]) ORDER BY 1, 2
ON CONFLICT (kind, name, fingerprint, marker, digest)
DO UPDATE SET loaded_at = excluded.loaded_at, queue = excluded.queue
"""
_READ = """
SELECT kind, name, fingerprint, marker, driftway.epoch_seconds(first_loaded_at),
       driftway.epoch_seconds(loaded_at), contract
FROM driftway.contracts
WHERE kind = 'workflow' AND name = ANY ($1) OR kind = 'activity' AND name = ANY ($2)
ORDER BY first_loaded_at, digest
"""
_OF_EVERY_BUILD = """
SELECT contract FROM driftway.contracts WHERE kind = 'workflow' AND name = $1 AND NOT EXISTS (
    SELECT FROM driftway.workers w, unnest(w.workflows, w.fingerprints) d (type, fingerprint)
    WHERE d.type = $1 AND w.expires_at > clock_timestamp() AND NOT EXISTS (
        SELECT FROM driftway.contracts c
        WHERE c.kind = 'workflow' AND c.name = $1 AND c.fingerprint = d.fingerprint))
GROUP BY contract ORDER BY max(loaded_at) DESC
"""
_IN_USE = """
SELECT contract FROM driftway.contracts WHERE kind = 'workflow' AND name = $1
ORDER BY marker = $2 DESC, fingerprint = ANY ($3) DESC, loaded_at DESC LIMIT 1
"""
_OF_TASK = """
SELECT contract FROM driftway.contracts WHERE kind = 'activity' AND name = $1
  AND NOT EXISTS (SELECT FROM driftway.definitions WHERE type = $1)
GROUP BY contract ORDER BY max(loaded_at) DESC
"""


async def store(database: Database, app: "App", marker: str | None) -> None:
    """Record the contract of each workflow and activity that a worker has loaded."""
    loaded = [("workflow", name, d.fingerprint, d.contract) for name, d in app.workflows.items()]
    loaded += [("activity", name, "", found) for name, found in app.activity_contracts.items()]
    rows = [(*key, contract.digest(), to_text(contract)) for *key, contract in loaded]
    queues = [app.activities[name].queue if kind == "activity" else None for kind, name, *_ in rows]
    await database.fetch(_STORE, *map(list, zip(*rows, strict=True)), queues, marker or "")


async def read(
    database: Database, workflows: Sequence[str], activities: Sequence[str] = ()
) -> list[StoredContract]:
    """Return the contracts of these workflows and activities, the first to be loaded first.

    Workers of schema 9 store none, so a stored definition may have no contract.
    """
    rows = await database.fetch(_READ, workflows, activities)
    # Most releases leave most contracts as they were, so equal ones are decoded once.
    decoded = {text: msgspec.json.decode(text, type=Contract) for text in {r[-1] for r in rows}}
    return [
        StoredContract(
            kind=kind,
            name=name,
            fingerprint=fingerprint,
            marker=marker,
            first_loaded_at=float(first),
            loaded_at=float(last),
            contract=decoded[text],
        )
        for kind, name, fingerprint, marker, first, last, text in rows
    ]


async def in_use(
    database: Database, workflow: str, marker: str, live_fingerprints: Sequence[str]
) -> Contract | None:
    """Return the contract that a run with this marker most likely gets, preferring live code."""
    rows = await database.fetch(_IN_USE, workflow, marker, live_fingerprints)
    return msgspec.json.decode(rows[0][0], type=Contract) if rows else None


async def of_every_build(database: Database, workflow: str) -> list[Contract]:
    """Return the distinct contracts of a workflow or a plain task, the last to be loaded first.

    Return none while a worker of schema 9 serves it, since what that accepts is not known.
    """
    rows = await database.fetch(_OF_EVERY_BUILD, workflow)
    if rows:
        return [msgspec.json.decode(text, type=Contract) for (text,) in rows]
    rows = await database.fetch(_OF_TASK, workflow)
    return [msgspec.json.decode(text, type=Contract).as_task(workflow) for (text,) in rows]
