"""Advancing runs: load what is new, run workflow code for one turn, and commit the turn.

No worker owns a run. A worker whose commit loses a race discards its cached execution, keeps the
turn's inputs, and loads the run again. A run that is costly to replay sticks to the worker that
took its last turn, so that workers seldom race for it.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import assert_never

import anyio
from anyio.abc import TaskGroup
from msgspec import Raw, Struct

from driftway.model.blob_references import BlobError
from driftway.model.envelopes import SealedError
from driftway.model.errors import DriftwayError, LimitError, UnavailableError, UnknownInputError
from driftway.model.events import CancelRequested, Event, Input
from driftway.model.interceptors import InterceptorChain
from driftway.model.limits import HANDLER_WAIT_SECONDS, HISTORY_EVENTS, HISTORY_WARNING, MIB
from driftway.model.log import log
from driftway.model.status import Block
from driftway.replay import Blocked, CancelMissed
from driftway.replay.state import Skipped
from driftway.routing.fleet import FleetView
from driftway.routing.messages import Handoff, StreamEntry
from driftway.routing.publisher import Publisher
from driftway.store.batcher import Batcher, BatchSender
from driftway.store.blobs.writing import BlobWriter
from driftway.store.constants import CRASH_THRESHOLD
from driftway.store.database import Database
from driftway.store.results import LeaseLost, ResultReady
from driftway.store.writes import turns, unknown_input
from driftway.store.writes.turns import Commit, LoadedRun, RefusalOutcome, TurnOutcome
from driftway.store.writes.unknown_input import SkipRequest
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.activities.admission import Admission
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.reporter import OutcomeReporter
from driftway.worker.clock import Clock
from driftway.worker.dispatcher import Dispatcher
from driftway.worker.metrics import Meter
from driftway.worker.status import SessionStatus
from driftway.worker.workflows import commit_plan
from driftway.worker.workflows.cache import CachedRun
from driftway.worker.workflows.large_commits import LargeCommits
from driftway.worker.workflows.loader import RunLoader, request_for
from driftway.worker.workflows.run_table import InFlightRun, RunTable
from driftway.worker.workflows.watchdog import WATCHDOG

INBOX_PAGE = 1000
"""How many inbox entries one turn normally takes."""

_BATCH_SECONDS = 0.05
"""A batch takes no more turns after this long, so that slow turns are committed as they go."""
_REPLAY_SECONDS = 0.02
"""How long replays may keep the event loop from other work."""
_STORE_RETRY_SECONDS = 1.0
_LARGE_TURN_BYTES = MIB
"""A turn of this size is committed apart from the others."""

_UNKNOWN_FIELDS_SECONDS = 1.0
"""How long a worker remembers that no live build knew some fields. Senders such as webhooks always
have extra fields, and asking the other builds about every message would be slow."""


class TurnFailedError(DriftwayError):
    """The worker could not prepare a turn, or Postgres rejected its commit. The run blocks."""


_TARGET_CLOSING_PAUSE = 0.1
"""Seconds before a sender replays and tries again. Its target may take ten seconds to close."""


class _PendingTurn(Struct, gc=False):
    """A turn that workflow code has taken and that is not yet committed."""

    run: InFlightRun
    cached: CachedRun
    commit: Commit
    event_count: int
    reserved: list[ActivityTask]
    """New tasks that start on this worker if the commit leases them."""
    started_at: float
    size: int


class _TakenTurn(Struct, gc=False):
    """What workflow code did in a turn. Its commit can be planned once its blobs are stored."""

    run: InFlightRun
    cached: CachedRun
    events: list[Event]
    finished: list[str]
    adopted: bool
    started_at: float
    payloads: list[Raw]
    """Those that become blobs."""

    @property
    def size(self) -> int:
        return sum(map(len, self.payloads))


class _Refusal(Struct, frozen=True):
    run: InFlightRun
    row: LoadedRun
    block: Block
    skip: SkipRequest | None = None
    """Set if the only obstacle is input that this build does not know."""


class WorkflowProcessor:
    """Does the work that each state in `state.py` stands for, for batches of runs.

    It takes runs from the queues of `RunTable`, and owns the loads, commits and refusals that are
    in flight. `WorkerSession` keeps `run` going for as long as the session lasts.
    """

    def __init__(
        self,
        *,
        worker: WorkerInfo,
        status: SessionStatus,
        database: Database,
        clock: Clock,
        table: RunTable,
        loader: RunLoader,
        admission: Admission,
        reporter: OutcomeReporter,
        dispatcher: Dispatcher,
        publisher: Publisher,
        fleet: FleetView,
        interceptors: InterceptorChain | None,
        meter: Meter | None,
    ) -> None:
        self._worker = worker
        self._workflow_types = frozenset(loader.definitions)
        self._status = status
        self._database = database
        self._clock = clock
        self._table = table
        self._loader = loader
        self._admission = admission
        self._reporter = reporter
        self._dispatcher = dispatcher
        self._publisher = publisher
        self._fleet = fleet
        self._interceptors = interceptors
        self._meter = meter
        self._unknown_fields: set[Skipped] = set()
        self._unknown_fields_until = 0.0
        self._loads: BatchSender[InFlightRun] = BatchSender(self._load, self._on_error)
        self._commits: BatchSender[_PendingTurn] = BatchSender(self._commit, self._on_commit_error)
        self._large_commits = LargeCommits(self._commit_large, table.memory.batch)
        self._group: TaskGroup | None = None
        self._refusals: Batcher[_Refusal] = Batcher(
            self._write_refusals, lambda refusal, error: self._on_error(refusal.run, error)
        )

    async def run(self) -> None:
        """Process runs until cancelled."""
        try:
            async with anyio.create_task_group() as group:
                self._group = group
                group.start_soon(self._table.to_load.serve, self._load_next_batch)
                group.start_soon(self._table.to_replay.serve, self._replay_next_batch)
                group.start_soon(self._large_commits.run)
                group.start_soon(self._table.to_advance.serve, self._advance_next_batch)
        finally:
            for sender in (self._loads, self._commits, self._refusals):
                sender.abandon()

    # LOADING

    async def _load_next_batch(self) -> None:
        await self._loads.send(list(self._table.to_load.take()))

    async def _load(self, batch: list[InFlightRun]) -> None:
        max_bytes = await self._table.load_budget.wait()
        requests = [
            request_for(
                run.id,
                run.cached,
                forced=run.begin_load(),
                entries=None if run.needs_whole_inbox else INBOX_PAGE,
            )
            for run in batch
        ]
        loaded = await self._loader.load(requests, max_bytes)
        for row in loaded:
            if row.status == "running" and not self._can_advance(row):
                await self._hand_off(row)
        rows, truncated = {row.id: row for row in loaded}, bool(loaded) and loaded[-1].truncated
        until = monotonic() + _REPLAY_SECONDS
        with WATCHDOG:
            for run in batch:
                try:
                    if truncated and run.id not in rows:
                        self._table.to_load.add(run)
                    else:
                        self._replay(run, rows.get(run.id), until)
                except Exception as error:
                    self._on_error(run, error)  # Retrying the batch would replay the others twice.

    def _can_advance(self, row: LoadedRun) -> bool:
        return (
            row.type in self._workflow_types
            and self._worker.serves(row.queue, row.marker)
            and self._worker.code not in (row.refused or ())
        )

    async def _hand_off(self, row: LoadedRun) -> None:
        refused = row.refused or ()
        untried = [
            worker for worker in await self._fleet.live_workers() if worker.code not in refused
        ]
        if row.type in self._worker.activities and row.type not in self._workflow_types:
            # The name is also a workflow's, so workers that have only the activity cannot take it.
            untried = [worker for worker in untried if row.type in worker.workflows]
        self._dispatcher.hand_off(untried, row.queue, row.marker, StreamEntry([row.id]), row.type)

    def _replay(self, run: InFlightRun, row: LoadedRun | None, until: float) -> None:
        """Bring the run's cached execution up to date with the row, if it needs a turn."""
        if row is None or row.status != "running" or not self._can_advance(row):
            self._give_up(run)
        elif row.crashes > CRASH_THRESHOLD and not run.isolated:
            self._give_up(run)  # It may crash this worker, so it runs only in isolation.
        elif row.sticky_worker or not (row.start or row.inbox or row.block or run.needs_turn):
            if row.sticky_worker and (row.start or row.inbox):
                self._publisher.post(row.sticky_worker, Handoff(StreamEntry([row.id]), row.queue))
            if not row.continues:
                run.discard_cached()
            elif run.cached is not None:
                run.cached.outdated = run.cached.seq != row.seq
            run.found_nothing()
            self._table.schedule(run)
        elif (block := self._loader.changes.block_for(row)) is not None:
            self._refuse(run, row, block)
        else:
            run.cached = self._loader.cached_run_for(row, run.cached)
            self._catch_up(run, row, until)

    async def _replay_next_batch(self) -> None:
        """Continue the unfinished replays, in turn, for a short time."""
        until = monotonic() + _REPLAY_SECONDS
        with WATCHDOG:
            for run in self._table.to_replay.take():
                assert run.cached is not None
                try:
                    self._catch_up(run, run.cached.row, until, delayed=True)
                except Exception as error:
                    self._on_error(run, error)
                if monotonic() >= until:
                    break

    def _catch_up(
        self, run: InFlightRun, row: LoadedRun, until: float, delayed: bool = False
    ) -> None:
        cached = run.cached
        assert cached is not None
        try:
            caught_up = cached.catch_up(row, until)
        except Blocked as blocked:
            self._refuse(run, row, blocked.block)
            return
        if row.turns:
            if blobs := cached.blobs_to_replay(self._table.memory.batch):
                self._load_blobs_later(run, cached, blobs)
            else:
                self._table.replay_later(run, row.size)
        elif not caught_up:
            self._table.load_next_page(run)
        elif delayed and cached.costly:
            self._table.load_again(run)  # A turn on a row this old would probably lose a race.
        elif blobs := cached.blobs_of_inputs(self._table.memory.batch):
            self._load_blobs_later(run, cached, blobs)
        else:
            self._table.mark_ready(run, row.size, row.inbox_complete)

    def _load_blobs_later(self, run: InFlightRun, cached: CachedRun, sizes: dict[str, int]) -> None:
        """Load blobs in the background, so that other runs do not wait for them."""

        async def load() -> None:
            row = cached.row
            await self._table.reserve_blobs(run, sum(sizes.values()))
            try:
                await self._loader.load_blobs(cached, sizes)
            except Exception as error:
                self._on_error(run, error)
            else:
                if row.turns:
                    self._table.replay_later(run, row.size)
                else:
                    self._table.mark_ready(run, row.size, row.inbox_complete)

        assert self._group is not None
        self._group.start_soon(load)

    # READY

    async def _advance_next_batch(self) -> None:
        """Run workflow code for a batch of ready runs, then commit their turns together.

        This starts only when a commit can go out at once, so each turn takes as many of the local
        results that have arrived by then as it may hold.
        """
        batch: list[_PendingTurn] = []
        large: list[_PendingTurn | _TakenTurn] = []
        size, until = 0, monotonic() + _BATCH_SECONDS
        with WATCHDOG:
            for run in self._table.to_advance.take():
                try:
                    turn = self._take_turn(run)
                except Exception as error:
                    self._fail_turn(run, "The turn failed", error)
                    turn = None
                if turn is not None:
                    size += turn.size
                    if type(turn) is _PendingTurn and turn.size < _LARGE_TURN_BYTES:
                        batch.append(turn)
                    else:
                        large.append(turn)
                if size >= self._table.memory.batch or monotonic() >= until:
                    break
        if large:
            self._large_commits.add(large, sum(turn.size for turn in large))
        if batch:
            await self._commits.send(batch)
        if large:
            await self._large_commits.wait_for_room()

    def _take_turn(self, run: InFlightRun) -> _PendingTurn | _TakenTurn | None:
        """Run workflow code until it waits. Return None if the turn must not be committed."""
        cached = run.cached
        assert cached is not None
        row, started_at = cached.row, 0.0 if self._meter is None else monotonic()
        adopted = not self._status.marker_retired and commit_plan.adopt(row, self._worker.marker)
        try:
            inputs = commit_plan.inputs_of(cached, run.needs_whole_inbox)
            finished, result_count, room = [], 0, self._table.memory.batch
            for result in run.results:
                result_count += 1
                # It is dropped if its call was in an earlier generation, or lost in a failover.
                if cached.has_turn(result.seq, result.turn_id):
                    inputs.append(result.task.outcome)
                    finished.append(result.task.key)
                if (room := room - result.task.result_bytes) <= 0:
                    break  # The rest wait for the next turn.
            events: list[Event] = cached.call(
                cached.execution.advance,
                self._clock.now(),
                inputs,
                # A message that is waiting beats a deadline, so timers wait for the whole inbox.
                timers=run.inbox_complete and result_count == len(run.results),
                cancel_first=run.cancel_first,
            )
            if (skipped := cached.execution.skipped) and not self._may_skip(run, skipped):
                self._refuse_unknown_input(run, cached, inputs)
                return None
            payloads = commit_plan.payloads_to_store(cached, events)
            taken = _TakenTurn(run, cached, events, finished, adopted, started_at, payloads)
            turn = taken if payloads else self._plan(taken, self._database.envelope.write)
        except CancelMissed:
            run.restart(cancel_first=True)
        except Blocked as blocked:
            over_limit = blocked.block.error == LimitError.__name__
            if not over_limit or row.inbox_complete or run.needs_whole_inbox:
                self._refuse(run, row, blocked.block)
                return None
            run.restart(whole_inbox=True)  # The inbox may hold a cancel, which raises the limit.
        else:
            run.took_turn(result_count)
            return turn
        # This unwinds workflow code. In an `except` block, that code would see our exception as
        # the `__context__` of its own.
        self._reload(run)
        return None

    def _plan(self, turn: _TakenTurn, encode: commit_plan.Encode) -> _PendingTurn:
        """Build a turn's commit, and reserve slots for the tasks that can start on this worker."""
        cached, events, row = turn.cached, turn.events, turn.cached.row
        commit, runnable = commit_plan.plan(
            cached, events, turn.finished, turn.adopted, encode, self._worker
        )
        size, event_count = len(commit.events or ""), len(events)
        history_bytes = size + turn.size if turn.payloads else size
        commit.sticky = self._table.caching and cached.costly_with(event_count, history_bytes)
        if emitted := cached.execution.take_emitted():
            size += commit_plan.add_items(commit, row, emitted, self._database.envelope)
        if size > self._table.memory.batch:
            runnable = []  # They would fill the slots for as long as this commit takes.
        reserved = []
        deliver = partial(self._table.deliver, commit.seq + 1, commit.turn_id)
        for new, call in runnable:
            task = self._admission.reserve(new, call, row.workflow_id, deliver)
            if task is not None:
                new.leased = True
                reserved.append(task)
        return _PendingTurn(turn.run, cached, commit, event_count, reserved, turn.started_at, size)

    # COMMITTING

    async def _commit_large(self, batch: list[_PendingTurn | _TakenTurn]) -> None:
        ready = [turn for turn in batch if isinstance(turn, _PendingTurn)]

        async def store(turn: _TakenTurn) -> None:
            large = turn.cached.large_values()
            writer = BlobWriter(self._database, large.recent, large.loaded.values())
            try:
                await writer.store(turn.payloads)
                ready.append(self._plan(turn, writer.write))
            except Blocked as blocked:
                self._refuse(turn.run, turn.cached.row, blocked.block)
            except Exception as error:
                if isinstance(error, UnavailableError):
                    await anyio.sleep(_STORE_RETRY_SECONDS)
                self._fail_commit(turn.run, "A large value could not be stored", error)

        async with anyio.create_task_group() as group:
            for turn in batch:
                if isinstance(turn, _TakenTurn):
                    group.start_soon(store, turn)
        if ready:
            await self._commits.send(ready)

    async def _commit(self, batch: list[_PendingTurn]) -> None:
        commits = {turn.run.id: turn.commit for turn in batch}
        result = await turns.commit(self._database, self._worker.id, list(commits.values()))
        if isinstance(result, LeaseLost):
            self._status.end()
            return
        if result.marker_retired:
            self._status.set_marker_retired(True)
        for notification in result.notifications:
            if type(notification) is ResultReady and notification.run in commits:
                body = _body_for(notification, commits[notification.run])
                self._publisher.notify(notification, body)
            else:
                self._dispatcher.dispatch((notification,))
        if self._status.ended.is_set():
            return
        for turn in batch:
            if result.routed:
                for new in turn.commit.tasks:
                    new.marker = result.routed.get(new.key, new.marker)
            if result.withheld:
                self._unreserve_withheld(turn, result.withheld)
            match outcome := result.outcomes[turn.run.id]:
                case TurnOutcome.COMMITTED:
                    self._on_committed(turn)
                case TurnOutcome.COMMITTED_WITH_MORE_INPUT:
                    turn.run.wake()
                    self._on_committed(turn)
                case TurnOutcome.CONFLICT if turn.commit.sticky:
                    # The winner has the run cached, so leave the inputs to it instead of replaying.
                    self._admission.unreserve(turn.reserved)
                    turn.run.wake()
                    self._give_up(turn.run)
                case TurnOutcome.CONFLICT | TurnOutcome.UNREAD_MESSAGES:
                    self._admission.unreserve(turn.reserved)
                    turn.run.restart(whole_inbox=outcome is TurnOutcome.UNREAD_MESSAGES)
                    self._reload(turn.run)
                case TurnOutcome.TARGET_CLOSING:
                    self._admission.unreserve(turn.reserved)
                    loop = asyncio.get_running_loop()
                    loop.call_later(_TARGET_CLOSING_PAUSE, self._retake_turn, turn.run)
                case _:
                    assert_never(outcome)

    def _retake_turn(self, run: InFlightRun) -> None:
        if not self._status.ended.is_set():
            run.restart()
            self._reload(run)

    def _unreserve_withheld(self, turn: _PendingTurn, keys: set[str]) -> None:
        """Give up the tasks that the commit did not lease, so that they are published as usual."""
        self._admission.unreserve(task for task in turn.reserved if task.key in keys)
        turn.reserved = [task for task in turn.reserved if task.key not in keys]
        for new in turn.commit.tasks:
            new.leased &= new.key not in keys

    def _on_committed(self, turn: _PendingTurn) -> None:
        run, cached, commit = turn.run, turn.cached, turn.commit
        if self._meter is not None:
            _measure(self._meter, turn)
        finished = [each.task for each in run.committed()]
        all_deleted = len(finished) == len(commit.finished_tasks)  # It may have dropped a result.
        self._admission.committed(finished, turn.reserved, all_deleted)
        for new in commit.tasks:
            if not new.leased:
                self._publisher.publish(new.queue, new.marker, new.key, new.name)
        cached.apply(commit, turn.event_count)
        closed = cached.execution.closed
        if cached.events % HISTORY_WARNING < turn.event_count and not closed:
            log().warning(
                "A run's history is long; it should call continue_as_new()",
                workflow_id=cached.row.workflow_id,
                workflow_type=cached.row.type,
                events=cached.events,
                limit=HISTORY_EVENTS,
            )
        if commit.wake_at is not None:
            if (delay := commit.wake_at - self._clock.now()) > 0:
                self._table.sweep_wakeup.expect(delay)
            else:
                run.wake(forced=True)
        if closed and cached.row.limit_key:
            self._table.sweep_wakeup.expect(0)  # Another of the key's runs may now begin.
        if closed and self._interceptors is not None:
            self._interceptors.run_closed(cached.closed_as(commit.status or "continued"))
        if closed or not self._table.caching:
            run.discard_cached()
        self._table.schedule(run)

    def _on_commit_error(self, turn: _PendingTurn, error: Exception) -> None:
        self._admission.unreserve(turn.reserved)
        self._fail_commit(turn.run, "Postgres refused the turn", error)

    def _fail_commit(self, run: InFlightRun, what: str, error: Exception) -> None:
        if isinstance(error, BlobError | UnavailableError):  # Taking the turn again may well work.
            log().warning(f"{what}; retrying", run=run.id, cause=str(error))
            run.restart()
            self._reload(run)
        else:
            self._fail_turn(run, what, error)

    # REFUSING

    def _fail_turn(self, run: InFlightRun, what: str, error: Exception) -> None:
        assert run.cached is not None
        if not isinstance(error, SealedError):
            error = TurnFailedError(f"{what}: {error}. Fix the cause, then repair the run.")
        self._refuse(run, run.cached.row, run.cached.blocked(error).block)

    def _refuse(
        self, run: InFlightRun, row: LoadedRun, block: Block, skip: SkipRequest | None = None
    ) -> None:
        run.refuse()
        self._refusals.add(_Refusal(run, row, block, skip))

    def _may_skip(self, run: InFlightRun, skipped: Sequence[Skipped]) -> bool:
        """Whether a turn may be committed without this input, as no live build knows it better."""
        now = monotonic()
        if now > self._unknown_fields_until:
            self._unknown_fields, self._unknown_fields_until = set(), now + _UNKNOWN_FIELDS_SECONDS
        if run.may_skip_input:
            self._unknown_fields.update(each for each in skipped if each.only_fields)
        return run.may_skip_input or self._unknown_fields.issuperset(skipped)

    def _refuse_unknown_input(
        self, run: InFlightRun, cached: CachedRun, inputs: list[Input]
    ) -> None:
        """Throw away a turn that went without some input, so that another build can take it."""
        skipped = cached.execution.skipped or ()
        first = max(skipped, key=lambda each: each.worth_waiting)
        cause, wait = first.reason, 0
        if first.worth_waiting and CancelRequested not in map(type, inputs):
            wait = HANDLER_WAIT_SECONDS
            cause += (
                f" Deploy a build that accepts the signal. After {wait // 60} minutes the run sets "
                "it aside and goes on."
            )
        skip = SkipRequest(run.id, cached.seq, len(skipped), wait, bool(cached.execution.set_aside))
        self._refuse(run, cached.row, cached.blocked(UnknownInputError(cause)).block, skip)

    async def _write_refusals(self, batch: list[_Refusal]) -> None:
        skips = [refusal.skip for refusal in batch if refusal.skip is not None]
        allowed: set[str] = set()
        if skips:
            allowed = await unknown_input.allow_skipping(self._database, self._worker.code, skips)
        if refused := [refusal for refusal in batch if refusal.run.id not in allowed]:
            await self._hand_off_or_block(refused)
        for refusal in batch:
            if refusal.skip is not None and refusal.run.id in allowed:
                if refusal.skip.sets_aside:
                    log().warning(
                        "No live build accepts a signal; setting it aside",
                        workflow_id=refusal.row.workflow_id,
                        workflow_type=refusal.row.type,
                        cause=str(refusal.block),
                    )
                refusal.run.restart(skip_input=True)
                self._reload(refusal.run)

    async def _hand_off_or_block(self, batch: list[_Refusal]) -> None:
        refusals = [(refusal.row, refusal.block) for refusal in batch]
        outcomes, notifications = await turns.refuse(self._database, self._worker.code, refusals)
        self._dispatcher.dispatch(notifications)
        for refusal in batch:
            match outcome := outcomes[refusal.run.id]:
                case RefusalOutcome.CONFLICT:
                    refusal.run.restart()
                    self._reload(refusal.run)
                    continue
                case RefusalOutcome.BLOCKED:
                    message = "A run is blocked"
                case RefusalOutcome.HANDED_OFF:
                    message = "This build cannot advance a run; leaving it to other builds"
                case _:
                    assert_never(outcome)
            log().error(
                message,
                workflow_id=refusal.row.workflow_id,
                workflow_type=refusal.row.type,
                cause=str(refusal.block),
            )
            self._give_up(refusal.run)

    # Back to IDLE without a commit

    def _reload(self, run: InFlightRun) -> None:
        run.discard_cached()
        self._table.schedule(run)

    def _give_up(self, run: InFlightRun, after_error: bool = False) -> None:
        """Take no turn. Local results go to the run's inbox, for the worker that does."""
        run.discard_cached()
        for result in run.give_up(after_error=after_error):
            self._reporter.report(result.task)
        self._table.schedule(run)

    def _on_error(self, run: InFlightRun, error: Exception) -> None:
        log().error("A run could not be loaded", run=run.id, exc_info=error)
        self._give_up(run, after_error=True)


def _measure(meter: Meter, turn: _PendingTurn) -> None:
    workflow, execution = turn.cached.row.type, turn.cached.execution
    meter.turn(workflow, monotonic() - turn.started_at)
    for change_id, version in execution.take_decisions():
        meter.count("version_decisions", workflow, change_id, str(version))
    if execution.closed:
        meter.count("runs_closed", workflow, turn.commit.status or "continued")


def _body_for(ready: ResultReady, commit: Commit) -> str | None:
    """Return the outcome or the reply that a client is waiting for, if this commit has it."""
    if ready.message_id is None:
        return commit.outcome
    replies = commit.extras.replies if commit.extras is not None else ()
    return next((reply.body for reply in replies if reply.id == ready.message_id), None)
