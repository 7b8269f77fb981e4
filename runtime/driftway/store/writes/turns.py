"""Loading runs and committing their turns."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from driftway.model.attributes import Value
from driftway.model.envelopes import SealedError
from driftway.model.errors import LimitError
from driftway.model.events import to_text
from driftway.model.limits import MIB
from driftway.model.status import Block, Status
from driftway.store.database import Database
from driftway.store.results import (
    ChangedRuns,
    LeaseLost,
    Notification,
    RunHandedOff,
    call,
    columns,
    runs_of,
)

_LOAD_BYTES = 32 * MIB


class LoadRequest(Struct, frozen=True, gc=False):
    run: str
    known_seq: int
    forced: bool
    """Send history even if the inbox is empty."""
    entries: int | None
    """How much of the inbox to send. None for all of it."""


class LoadedRun(Struct, gc=False):
    id: str
    workflow_id: str
    type: str
    queue: str
    marker: str
    status: Status | Literal["delayed"]
    generation: int
    seq: int
    base_seq: int
    read: int
    sent: int
    fingerprint: str | None
    parent_id: str | None
    start: str | None
    block: str | None
    refused: list[str] | None
    times: list[float] | None
    turns: list[str] | None
    """The next page of history."""
    inbox: list[str | None] | None
    """From `read + 1` on. None stands for an outcome that was meant for an earlier run."""
    now: float
    crashes: int = 0
    weight: int = 0
    """The bytes of its start, history and inbox."""
    cut: bool = False
    """The budget ran out here, and the runs that are missing must be asked for again."""


class NewTask(Struct, gc=False):
    run: str
    key: str
    generation: int
    step: int
    queue: str
    marker: str
    name: str
    call: str
    deadline: float | None
    leased: bool


class NewChild(Struct, frozen=True):
    run: str
    generation: int
    step: int
    parent_workflow_id: str
    id: str
    workflow_id: str
    type: str
    queue: str
    marker: str
    start: str
    timeout: float | None
    on_parent_close: str
    if_taken: str
    """The outcome to give the parent if the workflow id is in use."""


class Cancel(Struct, frozen=True):
    run: str
    target: str


class LimitKey(Struct, frozen=True):
    run: str
    task: str
    key: str


class NewVersions(Struct, frozen=True):
    run: str
    versions: dict[str, int]


class NewAttributes(Struct, frozen=True):
    run: str
    changes: dict[str, Value | None]


class NewReply(Struct, frozen=True):
    run: str
    id: str
    body: str


class Continuation(Struct, frozen=True):
    run: str
    archived: str
    """The id of the row that will keep the run that has ended."""
    outcome: str
    start: str


class Extras(Struct, omit_defaults=True):
    """What most turns do not have."""

    versions: list[NewVersions] = []
    attributes: list[NewAttributes] = []
    replies: list[NewReply] = []
    children: list[NewChild] = []
    child_cancels: list[Cancel] = []
    task_cancels: list[Cancel] = []
    limit_keys: list[LimitKey] = []
    needs_finalize: list[str] = []
    """Runs that end with a parent to tell, or with steps still open."""
    continuations: list[Continuation] = []


class Commit(Struct, gc=False):
    run: str
    seq: int
    read_from: int
    read_to: int
    at: float
    events: str | None
    wake_at: float | None
    marker: str
    fingerprint: str | None
    status: Status | None
    outcome: str | None
    # The rest are not columns of the batch of turns.
    done: Sequence[str]
    tasks: list[NewTask]
    extras: Extras | None
    adopted: bool = False
    """The run had no marker until this turn."""


class TurnOutcome(Enum):
    COMMITTED = auto()
    COMMITTED_WITH_MORE_INPUT = auto()
    """The turn was committed, and the run needs another."""
    CONFLICT = auto()
    """Nothing was written, because another writer changed the run after it was loaded."""
    UNREAD_MESSAGES = auto()
    """Nothing was written, because the turn would close the run with messages still unread."""


class CommitResult(Struct, frozen=True):
    outcomes: dict[str, TurnOutcome]
    """By run id."""
    withheld: set[str]
    """Tasks that were created without the lease that was asked for, as their queue has limits."""
    marker_retired: bool
    """The compatibility marker that a run was to adopt is retired."""
    notifications: list[Notification]


class RefusalOutcome(Enum):
    HANDED_OFF = auto()
    """A worker with another build will try the run."""
    BLOCKED = auto()
    """No live worker has a build that has not refused the run."""
    CONFLICT = auto()
    """Nothing was written, because the run changed after it was loaded."""


_LOAD = "SELECT * FROM driftway.load_runs($1, $2, $3, $4, $5, $6)"
_COMMIT = f"SELECT * FROM driftway.commit_turns({', '.join(f'${n}' for n in range(1, 27))})"
_REFUSE = "SELECT * FROM driftway.refuse_runs($1, $2, $3, $4, $5, $6)"
_HAND_ON = "SELECT * FROM driftway.hand_off_or_block($1)"


async def load(
    database: Database, wants: Sequence[LoadRequest], budget: int | None = None
) -> list[LoadedRun]:
    batch = columns(wants, "run", "known_seq", "forced", "entries")
    rows = await database.fetch(_LOAD, *batch, _LOAD_BYTES // len(wants), budget)
    return [LoadedRun(*row) for row in rows]


def _merge(parts: list[Extras]) -> str | None:
    if not parts:
        return None
    merged = {
        field: [entry for part in parts for entry in getattr(part, field)]
        for field in Extras.__struct_fields__
    }
    return to_text(Extras(**merged))


async def commit(
    database: Database, worker: str, commits: Sequence[Commit]
) -> CommitResult | LeaseLost:
    """Commit turns of several runs in one statement. Each turn is fenced by its own `seq`."""
    tasks = [task for turn in commits for task in turn.tasks]
    rows, notifications = await call(
        database,
        _COMMIT,
        worker,
        next((turn.marker for turn in commits if turn.adopted), None),
        *columns(
            commits,
            "run",
            "seq",
            "read_from",
            "read_to",
            "at",
            "events",
            "wake_at",
            "marker",
            "fingerprint",
            "status",
            "outcome",
        ),
        [turn.run for turn in commits for _ in turn.done],
        [key for turn in commits for key in turn.done],
        *columns(
            tasks,
            "run",
            "key",
            "generation",
            "step",
            "queue",
            "marker",
            "name",
            "call",
            "deadline",
            "leased",
        ),
        _merge([turn.extras for turn in commits if turn.extras is not None]),
        may_split=True,
    )
    outcomes = {turn.run: TurnOutcome.COMMITTED for turn in commits}
    withheld, marker_retired = set(), False
    for kind, run, task_key, _, _ in rows:
        match kind:
            case "dead":
                return LeaseLost()
            case "more":
                outcomes[run] = TurnOutcome.COMMITTED_WITH_MORE_INPUT
            case "lost":
                outcomes[run] = TurnOutcome.CONFLICT
            case "unread":
                outcomes[run] = TurnOutcome.UNREAD_MESSAGES
            case "withheld":
                withheld.add(task_key)
            case "retired":
                marker_retired = True
    return CommitResult(outcomes, withheld, marker_retired, notifications)


async def refuse(
    database: Database, code: str, refusals: Sequence[tuple[LoadedRun, Block]]
) -> tuple[dict[str, RefusalOutcome], list[Notification]]:
    """Each is a run as it was loaded, and why this code cannot move it."""
    runs = columns([row for row, _ in refusals], "id", "seq", "sent")
    blocks = [_text_of(block, database) for _, block in refusals]
    are_limits = [block.error == LimitError.__name__ for _, block in refusals]
    # The worker's other writes need its lease, which it loses once plaintext is refused.
    payloads = any(block.error != SealedError.__name__ for _, block in refusals)
    rows, notifications = await call(
        database, _REFUSE, code, *runs, blocks, are_limits, may_split=True, payloads=payloads
    )
    outcomes = {row.id: RefusalOutcome.HANDED_OFF for row, _ in refusals}
    outcomes |= dict.fromkeys(runs_of(rows, "blocked"), RefusalOutcome.BLOCKED)
    outcomes |= dict.fromkeys(runs_of(rows, "lost"), RefusalOutcome.CONFLICT)
    return outcomes, notifications


def _text_of(block: Block, database: Database) -> str:
    if block.error == SealedError.__name__:  # The codec is the trouble, so all must see why.
        return to_text(replace(block, traceback=""))
    return database.seals.write(block)


async def hand_on(database: Database, runs: Sequence[str]) -> ChangedRuns:
    """Hand each refused run to a build that has not tried it, or block it if there is none."""
    rows, notifications = await call(database, _HAND_ON, runs)
    handed_off = {each.run for each in notifications if type(each) is RunHandedOff}
    return ChangedRuns(handed_off | runs_of(rows, "blocked"), notifications)
