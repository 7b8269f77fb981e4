"""The records that operators read. The store builds them; the client and `release` return them."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from driftway.model.changes import ChangePoint

PlaintextPolicy = Literal["auto", "allow", "refuse"]
"""Whether a process with no payload codec may write payloads.

`auto` allows it until a worker with a codec starts, and then changes to `refuse`.
"""


class WorkerStatus(Struct, frozen=True):
    """One worker process and what it serves."""

    id: str
    name: str
    state: Literal["live", "draining", "silent"]
    """`silent` means that the worker's lease has expired."""
    started_at: datetime
    compatibility: str | None
    """The worker's own compatibility marker."""
    supported: list[str]
    """The other compatibility markers that it serves."""
    queues: list[str]
    workflows: list[str]
    activities: list[str]
    code: str
    """The digest of its source code."""
    running: int
    """How many activities it is running."""
    fingerprints: list[str]
    """The fingerprint of each entry of `workflows`."""


class KeyLimits(Struct, frozen=True):
    """What one limit key has of its own. None means that only its queue's limits apply."""

    key: str
    weight: int
    concurrency: int | None
    rate: int | None
    period: float | None
    open_runs: int | None


class QueueLimits(Struct, frozen=True):
    """The fleet-wide limits on a queue, and their current use. None means no limit."""

    queue: str
    concurrency: int | None
    per_key: int
    rate: int | None
    period: float | None
    """The seconds in which `rate` attempts may start."""
    running: int
    """How many activities hold a permit."""
    full_keys: int
    """How many limit keys have reached their concurrency."""
    held: int
    """How many activities are due, and wait only for a permit."""
    rate_used: int | None
    """How many attempts have started in the last `period`."""
    open_runs: int | None = None
    """How many runs of one limit key may be open at once."""
    keys: list[KeyLimits] = []
    """The limit keys that have limits or a weight of their own."""


class TrafficInterval(Struct, frozen=True):
    """How many runs started and closed in one interval of time."""

    at: datetime
    """The start of the interval."""
    started: int
    """Continue-as-new does not count as a start."""
    completed: int
    failed: int
    """Includes the runs that timed out."""


class OpenRunCount(Struct, frozen=True):
    """The number of open runs that share a definition and the same recorded versions."""

    type: str
    fingerprint: str | None
    """None for runs that have had no turn yet."""
    versions: dict[str, int]
    open: int


class LoadedDefinition(Struct, frozen=True):
    """A workflow definition that some worker has loaded, now or in the past."""

    type: str
    fingerprint: str
    first_loaded_at: datetime
    change_points: dict[str, ChangePoint]


class Policy(Struct, frozen=True):
    """Which build, named by its compatibility marker, a queue's new runs get.

    ```python
    for policy in await Rollouts(client).policies():
        print(policy.queue, policy.current, policy.ramp, policy.percent)
    ```
    """

    queue: str
    current: str | None = None
    """None leaves it to the environment."""
    ramp: str | None = None
    percent: float = 0.0
    earlier: list[str] = []
    """What `current` was before, the latest last. An empty one stands for none."""
    changed_at: datetime | None = None
    change: int | None = None
    """The id of the `Change` that made this policy."""


class Change(Struct, frozen=True):
    """One entry in the rollout log.

    ```python
    for change in await Rollouts(client).log():
        print(change.at, change.operator, change.action, change.detail)
    ```
    """

    id: int
    at: datetime
    operator: str
    action: str
    queue: str | None
    marker: str | None
    detail: str
