"""Loading runs and committing their turns."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from driftway.model.attributes import Value
from driftway.model.envelopes import PayloadEnvelope, SealedError
from driftway.model.errors import LimitError, UnknownInputError
from driftway.model.events import ActivityScheduled, ChildStarted, GivenAs, to_text
from driftway.model.limits import MIB
from driftway.model.status import Block, Status
from driftway.store.constants import PAUSED_PREFIX
from driftway.store.database import Database
from driftway.store.reads.run_rows import RunRow
from driftway.store.results import (
    ChangedRuns,
    LeaseLost,
    Notification,
    RunHandedOff,
    array_literal,
    call,
    call_named,
    columns,
    names_literal,
    runs_of,
)
from driftway.store.staging import StagedTexts

HISTORY_PAGE_BYTES = 32 * MIB
"""The history that one load returns, shared equally among its runs."""
STAGED_TURN_BYTES = 16 * MIB
"""A larger turn's texts are sent ahead of its commit, in pieces."""


class LoadRequest(Struct, frozen=True, gc=False):
    run: str
    known_seq: int
    """The last turn that the caller has already replayed."""
    forced: bool
    """Return history even if the inbox is empty."""
    entries: int | None
    """How many inbox entries to return. None means all of them, up to `WHOLE_INBOX_BYTES`."""
    known_turn: int | None = None
    """The id of the turn `known_seq`."""


class LoadedRun(Struct):
    """A run's row, with a page of its history and a page of its inbox."""

    id: str
    workflow_id: str
    type: str
    queue: str
    marker: str
    status: Status | Literal["delayed"]
    generation: int
    seq: int
    """The number of the last committed turn. Numbering continues across generations."""
    base_seq: int
    """The number of the last turn of the previous generation, or 0."""
    read: int
    """How many inbox entries turns have consumed."""
    sent: int
    """How many inbox entries there have been in all."""
    fingerprint: str | None
    parent_id: str | None
    start: str | None
    """The encoded `Start`, until the first turn has moved it into history."""
    block: str | None
    refused: list[str] | None
    """The source digests of the builds that could not advance the run."""
    times: list[float] | None
    """The time of each of `turns`."""
    turns: list[str] | None
    """The next page of history."""
    inbox: list[str | None] | None
    """The entries from `read + 1` on. None stands for an outcome for an earlier generation."""
    now: float
    crashes: int = 0
    size: int = 0
    """The bytes of its start, history and inbox."""
    truncated: bool = False
    """The load's byte budget ran out at this row. Ask again for the runs that are missing."""
    continues: bool = False
    """History has the turn that the caller knew, so `turns` follows it. Otherwise `turns` starts
    at the beginning: the run has continued as new, or a failover has lost that turn."""
    last_turn: int | None = None
    """The id of the turn `seq`, if history has one."""
    turn_ids: list[int] | None = None
    """The id of each of `turns`."""
    entry_ids: list[int] | None = None
    """The id of each entry of `inbox`."""
    sticky_worker: str | None = None
    """Another live worker that has this run's long history cached. No history was loaded."""
    plain_keys: bool = False
    """Workers of an earlier release are running, and new tasks need keys that they can find."""
    other_service: bool = False
    """It is the child of another service's run, and did not inherit its compatibility marker."""
    priority: int = 0
    limit_key: str = ""
    codec_error: SealedError | None = None
    """Why some of the row's text is still in its envelope."""

    @property
    def paused(self) -> bool:
        return self.queue.startswith(PAUSED_PREFIX)

    @property
    def inbox_complete(self) -> bool:
        """Whether `inbox` reaches the last entry that the run had been sent."""
        return self.read + len(self.inbox or ()) >= self.sent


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
    """Lease the task to the committing worker, which has reserved a slot for it."""
    is_new: bool = False
    """The run's first turn schedules it, so it waits behind the tasks of runs that have begun."""
    priority: int = 0
    run_key: str = ""
    """The limit key of its run."""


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
    priority: int = 0
    limit_key: str = ""


class Cancel(Struct, frozen=True):
    run: str
    target: str
    """The run id of a child."""


class NewSend(Struct, frozen=True):
    """A signal or a cancel for another run. The later fields are as in `runs.NewMessage`."""

    run: str
    generation: int
    step: int
    workflow_id: str
    target: str | None
    """The run id of a child, or None for whichever run has the workflow id."""
    id: str
    body: str
    most_unread: int | None
    handler: str | None
    closing: str | None
    """The event with which a cancel closes a delayed run."""


class Route(Struct, frozen=True):
    """A step that may be another service's, and would then get that service's marker."""

    run: str
    step: str
    """The key of a task, or the run id of a child."""
    name: str
    queue: str
    given: GivenAs
    type: str
    """The type of the run that takes the step. `home` and `marker` are its queue and marker."""
    home: str
    marker: str
    workflow_id: str
    """Decides which side of a ramp the step is on."""


def route_of(
    run: LoadedRun | RunRow, chain: str, id: str, step: ActivityScheduled | ChildStarted
) -> Route:
    workflow_id = step.workflow_id if isinstance(step, ChildStarted) else run.workflow_id
    target = step.name, step.queue or run.queue, step.given
    return Route(chain, id, *target, run.type, run.queue, run.marker, workflow_id)


class TaskCancel(Struct, frozen=True):
    run: str
    step: int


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
    body: str | None
    """None if the update's handler has only started."""


class NewItems(Struct, frozen=True):
    """A batch of what workflow code has emitted."""

    run: str
    generation: int
    count: int
    items: str


class Continuation(Struct, frozen=True):
    run: str
    archived: str
    """The id of the new row in which the run that has ended is archived."""
    outcome: str
    start: str


class HeldBlobs(Struct, frozen=True):
    """A turn whose events refer to blobs."""

    run: str
    children: list[str]
    """The run ids of the children that it starts."""


class NewOutcome(Struct, frozen=True):
    """The outcome of a step that had finished before its run was retried."""

    run: str
    generation: int
    body: str


class Extras(Struct, omit_defaults=True):
    """The writes that most turns do not need. They travel as one JSON parameter."""

    versions: list[NewVersions] = []
    attributes: list[NewAttributes] = []
    replies: list[NewReply] = []
    emitted: list[NewItems] = []
    children: list[NewChild] = []
    child_routes: list[Route] = []
    task_routes: list[Route] = []
    sends: list[NewSend] = []
    outcomes: list[NewOutcome] = []
    child_cancels: list[Cancel] = []
    task_cancels: list[TaskCancel] = []
    limit_keys: list[LimitKey] = []
    needs_finalize: list[str] = []
    """Closing runs that have a parent to notify, or steps that are still open."""
    continuations: list[Continuation] = []
    blobs: list[HeldBlobs] = []


class Commit(Struct, gc=False):
    """Everything that one turn writes. `seq`, `read_from` and the ids it saw are its fence."""

    run: str
    seq: int
    read_from: int
    read_to: int
    """The turn consumed the inbox entries after `read_from`, up to and including this one."""
    at: float
    events: str | None
    wake_at: float | None
    marker: str
    fingerprint: str | None
    status: Status | None
    outcome: str | None
    finished_tasks: Sequence[str]
    """The keys of local tasks whose outcomes are among `events`."""
    tasks: list[NewTask]
    extras: Extras | None
    turn_id: int
    last_turn: int | None
    """The id of the turn `seq`."""
    last_entry: int | None
    """The id of the inbox entry `read_to`, if the turn consumed any."""
    sticky: bool = False
    """The run is costly to replay, so other workers should pass its wake-ups to this one."""
    adopted: bool = False
    """This turn gives the run its first compatibility marker."""


class TurnOutcome(Enum):
    COMMITTED = auto()
    COMMITTED_WITH_MORE_INPUT = auto()
    """The turn was committed, and the run needs another."""
    CONFLICT = auto()
    """Nothing was written, because another writer changed the run after it was loaded."""
    UNREAD_MESSAGES = auto()
    """Nothing was written, because the turn would close the run with messages still unread."""
    TARGET_CLOSING = auto()
    """Nothing was written, because a run that the turn sends to is holding messages back."""


class CommitResult(Struct, frozen=True):
    outcomes: dict[str, TurnOutcome]
    """By run id."""
    withheld: set[str]
    """Tasks that were created without the lease that was asked for, as their queue has limits."""
    marker_retired: bool
    """The compatibility marker that a run was to adopt is retired."""
    notifications: list[Notification]
    routed: dict[str, str]
    """By key, the compatibility markers of the new tasks that are for another service."""


class RefusalOutcome(Enum):
    HANDED_OFF = auto()
    """A worker with another build will try the run."""
    BLOCKED = auto()
    """Every live build has refused the run."""
    CONFLICT = auto()
    """Nothing was written, because the run changed after it was loaded."""


_LIFTED_BY_CANCEL = (LimitError.__name__, UnknownInputError.__name__)
"""The causes of a block that a cancel request may get past."""

# The select list comes from the struct, so rows can be passed to it by position, which is fastest.
_LOAD = f"""
SELECT {", ".join(LoadedRun.__struct_fields__)} FROM (
    SELECT *, weight AS size, cut AS truncated, NULL AS codec_error
    FROM driftway.load_runs(
        $1::text::uuid[], $2::text::integer[], $3::text::bigint[], $4::text::boolean[],
        $5::text::integer[], $6, $7, $8)) loaded
"""
_REFUSE = "SELECT * FROM driftway.refuse_runs($1, $2, $3, $4, $5, $6, $7)"
_HAND_OFF = "SELECT * FROM driftway.hand_off_or_block($1)"


async def load(
    database: Database,
    requests: Sequence[LoadRequest],
    budget: int | None = None,
    worker: str | None = None,
) -> list[LoadedRun]:
    """Load runs, stopping after `budget` bytes. Their text comes back as if there were no codec.

    Only a load that names its `worker` can find a `sticky_worker`.
    """
    batch = map(
        array_literal, columns(requests, "run", "known_seq", "known_turn", "forced", "entries")
    )
    page_bytes = min(HISTORY_PAGE_BYTES // len(requests), budget or HISTORY_PAGE_BYTES)
    rows = await database.fetch(_LOAD, *batch, page_bytes, budget, worker)
    loaded = [LoadedRun(*row) for row in rows]
    if database.envelope.codec is not None:
        for run in loaded:
            _open_payloads(run, database.envelope)
    return loaded


def _open_payloads(run: LoadedRun, envelope: PayloadEnvelope) -> None:
    """Replace each envelope by its content, so that the codec never runs as part of a replay."""
    try:
        run.turns = run.turns and list(map(envelope.unseal, run.turns))
        run.start = run.start and envelope.unseal(run.start)
        run.inbox = run.inbox and [body and envelope.unseal(body) for body in run.inbox]
    except SealedError as error:
        run.codec_error = error  # It blocks this run when the text is needed, and no other run.


def _merge(parts: list[Extras]) -> str | None:
    if not parts:
        return None
    merged = {
        name: [entry for part in parts for entry in getattr(part, name)]
        for name in Extras.__struct_fields__
    }
    return to_text(Extras(**merged))


def _stage(turn: Commit, staged: StagedTexts) -> Commit:
    """Return a copy of a turn, with its large texts moved to `staged`."""
    assert turn.events is not None
    if (extras := turn.extras) is not None:
        extras = replace(
            extras,
            children=[
                replace(child, start=staged.add(f"{turn.run}/{child.step}", child.start))
                for child in extras.children
            ],
            sends=[
                replace(send, body=staged.add(f"{turn.run}/{send.step}", send.body))
                for send in extras.sends
            ],
        )
    tasks = [replace(task, call=staged.add(task.key, task.call)) for task in turn.tasks]
    return replace(turn, events=staged.add(turn.run, turn.events), tasks=tasks, extras=extras)


async def commit(
    database: Database, worker: str, commits: Sequence[Commit]
) -> CommitResult | LeaseLost:
    """Commit turns of several runs in one statement. Each turn is fenced by its own `seq`."""
    staged = None
    if large := {turn.run for turn in commits if len(turn.events or "") > STAGED_TURN_BYTES}:
        staged = StagedTexts()
        commits = [_stage(turn, staged) if turn.run in large else turn for turn in commits]
    tasks = [task for turn in commits for task in turn.tasks]
    ranked = [task for task in tasks if task.priority or task.run_key]
    arguments = {
        "_worker": worker,
        "_adopted": next((turn.marker for turn in commits if turn.adopted), None),
        "_ids::uuid[]": array_literal([turn.run for turn in commits]),
        "_seqs::integer[]": array_literal([turn.seq for turn in commits]),
        "_reads_from::bigint[]": array_literal([turn.read_from for turn in commits]),
        "_reads_to::bigint[]": array_literal([turn.read_to for turn in commits]),
        "_times::float8[]": array_literal([turn.at for turn in commits]),
        "_events": [turn.events for turn in commits],
        "_wake_times::float8[]": array_literal([turn.wake_at for turn in commits]),
        "_markers::text[]": names_literal([turn.marker for turn in commits]),
        "_fingerprints::text[]": array_literal([turn.fingerprint for turn in commits]),
        "_statuses::text[]": array_literal([turn.status for turn in commits]),
        "_outcomes": [turn.outcome for turn in commits],
        "_turn_ids::bigint[]": array_literal([turn.turn_id for turn in commits]),
        "_last_turns::bigint[]": array_literal([turn.last_turn for turn in commits]),
        "_last_entries::bigint[]": array_literal([turn.last_entry for turn in commits]),
        "_sticky::uuid[]": array_literal([turn.run for turn in commits if turn.sticky]),
        "_done_runs::uuid[]": array_literal(
            [turn.run for turn in commits for _ in turn.finished_tasks]
        ),
        "_done_keys::text[]": array_literal(
            [key for turn in commits for key in turn.finished_tasks]
        ),
        "_task_runs::uuid[]": array_literal([task.run for task in tasks]),
        "_task_keys::text[]": array_literal([task.key for task in tasks]),
        "_task_generations::integer[]": array_literal([task.generation for task in tasks]),
        "_task_steps::integer[]": array_literal([task.step for task in tasks]),
        "_task_queues::text[]": names_literal([task.queue for task in tasks]),
        "_task_markers::text[]": names_literal([task.marker for task in tasks]),
        "_task_names::text[]": names_literal([task.name for task in tasks]),
        "_task_calls": [task.call for task in tasks],
        "_task_deadlines::float8[]": array_literal([task.deadline for task in tasks]),
        "_task_leases::boolean[]": array_literal([task.leased for task in tasks]),
        "_task_are_new::boolean[]": array_literal([task.is_new for task in tasks]),
        "_task_priorities": [task.priority for task in tasks] if ranked else None,
        "_task_run_keys": [task.run_key for task in tasks] if ranked else None,
        "_extras": _merge([turn.extras for turn in commits if turn.extras is not None]),
    }
    rows, notifications = await call_named(
        database, "driftway.commit_turns", arguments, may_split=True, staged=staged
    )
    outcomes = dict.fromkeys([turn.run for turn in commits], TurnOutcome.COMMITTED)
    withheld, marker_retired, routed = set(), False, {}
    for kind, run, task_key, _, marker in rows:
        match kind:
            case "dead":
                return LeaseLost()
            case "more":
                outcomes[run] = TurnOutcome.COMMITTED_WITH_MORE_INPUT
            case "lost":
                outcomes[run] = TurnOutcome.CONFLICT
            case "gated":
                outcomes[run] = TurnOutcome.TARGET_CLOSING
            case "unread":
                outcomes[run] = TurnOutcome.UNREAD_MESSAGES
            case "withheld":
                withheld.add(task_key)
            case "routed":
                routed[task_key] = marker
            case "retired":
                marker_retired = True
    return CommitResult(outcomes, withheld, marker_retired, notifications, routed)


async def refuse(
    database: Database, code: str, refusals: Sequence[tuple[LoadedRun, Block]]
) -> tuple[dict[str, RefusalOutcome], list[Notification]]:
    """Record that the build `code` cannot advance these runs, each as it was loaded."""
    runs = columns([row for row, _ in refusals], "id", "seq", "last_turn", "sent")
    blocks = [_encode_block(block, database) for _, block in refusals]
    are_limits = [block.error in _LIFTED_BY_CANCEL for _, block in refusals]
    # Only this write needs the plaintext check. A worker's other writes need its lease, which a
    # worker with no codec loses once plaintext is refused.
    payloads = any(block.error != SealedError.__name__ for _, block in refusals)
    rows, notifications = await call(
        database, _REFUSE, code, *runs, blocks, are_limits, may_split=True, payloads=payloads
    )
    outcomes = {row.id: RefusalOutcome.HANDED_OFF for row, _ in refusals}
    outcomes |= dict.fromkeys(runs_of(rows, "blocked"), RefusalOutcome.BLOCKED)
    outcomes |= dict.fromkeys(runs_of(rows, "lost"), RefusalOutcome.CONFLICT)
    return outcomes, notifications


def _encode_block(block: Block, database: Database) -> str:
    if block.error == SealedError.__name__:  # Readers with no working codec must see this.
        return to_text(replace(block, traceback=""))
    return database.envelope.write(block)


async def hand_off(database: Database, runs: Sequence[str]) -> ChangedRuns:
    """Hand each refused run to a build that has not tried it, or block it if there is none."""
    rows, notifications = await call(database, _HAND_OFF, runs, may_split=True)
    handed_off = {each.run for each in notifications if type(each) is RunHandedOff}
    return ChangedRuns(handed_off | runs_of(rows, "blocked"), notifications)
