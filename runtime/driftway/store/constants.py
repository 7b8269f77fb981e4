"""Constants that the SQL routines use. A routine writes `{{NAME}}` for the value given here.

The values are part of the routines' hash, so changing one installs a new set of routines.
"""

from typing import Final

from driftway.model import limits
from driftway.model.envelopes import SQL_PATTERNS

CRASH_THRESHOLD: Final = 2
"""After this many worker crashes, a run or task is a poison candidate and is tried in isolation.
Migration 0003 indexes the rows with `crashes >= 2`, so a lower value needs new indexes."""

POISON_CANDIDATE_BATCH: Final = 8
"""The most poison candidates of one queue for which permits are kept free."""

DELIVERY_GRACE_SECONDS: Final = 0.5
"""How long Redis has to deliver new work before a sweep may claim it."""

SWEEP_SECONDS: Final = 0.5
"""The longest pause between sweeps, while a worker has capacity."""

BEGUN_SHARE: Final = 0.75
"""The part of a sweep or a batch that goes to runs that have begun, while new starts also wait."""

AGEING_SECONDS: Final = 30
"""Work that has waited this long gets a share, even while work of a higher priority waits."""

AGEING_PERIOD: Final = 10
"""That share is one in this many sweeps, or one in this many places in a worker's batch."""

CLOSE_GATE_SECONDS: Final = 10
"""The longest that senders are held back so that a run can read its inbox and close."""

CLAIM_BYTES: Final = 16 * 1024 * 1024
"""A claim stops leasing tasks once their arguments reach this size."""

WHOLE_INBOX_BYTES: Final = 16 * 1024 * 1024
"""A load that asks for a run's whole inbox stops at this size."""

LOAD_TURNS: Final = 2000
"""The most turns of one run's history that one load returns."""

MAX_WATCHERS: Final = 32
"""The most clients that are notified when a run closes. Any others poll."""

STREAM_BYTES: Final = limits.STREAM_BYTES

STREAM_PAGE_BATCHES: Final = 500
"""The most batches of one run's stream that one read returns."""

MAINTENANCE_SECONDS: Final = 1
"""How often each worker looks for expired leases, timeouts and due schedules."""

REMOVE_LIMIT: Final = -1
"""Given as a queue's concurrency or rate, removes that limit."""

OVERDUE_BATCH: Final = 500
"""The most overdue items of each kind that one maintenance pass handles."""

PRUNE_RUNS: Final = 200
"""The most closed runs that one transaction deletes."""

PRUNE_ROWS: Final = 10_000
"""A pruning transaction also ends once it has deleted this many turns and messages."""

MIN_RECEIPT_SECONDS: Final = 60
"""Pruning a chain's earlier runs keeps the receipts that are younger than this."""

DEMAND_HORIZON_SECONDS: Final = 60
"""By default, `demand` counts work that becomes due within this time."""

DEMAND_COUNT_LIMIT: Final = 100_000
"""By default, `demand` stops counting one workflow's or activity's backlog here."""

ROUTINE_RENEWAL_SECONDS: Final = 3600
"""How often each worker and client records that it still uses its set of routines."""

ROUTINE_RETENTION_DAYS: Final = 30
"""A set of routines is dropped once no process has used it for this long."""

PAUSED_PREFIX: Final = "{paused}"
"""Put before the queue of a paused run and of its tasks. No real queue has braces in its name."""

NOWAIT_SETTING: Final = "dw.nowait"
"""The Postgres setting that makes a statement fail on a locked run instead of waiting."""

BLOB_GRACE_SECONDS: Final = 86_400
"""How long an uploaded blob is kept while nothing refers to it yet."""
COLLECT_BLOBS: Final = 50
"""The blobs that one transaction checks. It holds an advisory lock on each."""
BLOB_GONE: Final = "DW020"
"""The SQLSTATE raised for a reference to a blob that has been collected."""
ENVELOPE_START, ENVELOPE_MIDDLE, ENVELOPE_BLOBS = SQL_PATTERNS

PLAINTEXT_REFUSED: Final = "DW001"
"""The SQLSTATE raised when a process with no payload codec may not write payloads."""
