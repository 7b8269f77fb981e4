"""Moving runs: load what is new, take a turn, commit it, and go on while there is more.

Nobody owns a run. A worker that loses a race throws its copy away and keeps its inputs.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import assert_never

from driftway.model.envelopes import SealedError
from driftway.model.errors import LimitError
from driftway.model.events import Event
from driftway.model.limits import HISTORY_EVENTS, HISTORY_WARNING, MIB
from driftway.model.log import log
from driftway.model.status import Block
from driftway.replay import Blocked, CancelMissed
from driftway.routing.messages import StreamEntry
from driftway.store.batcher import Batcher
from driftway.store.constants import CRASH_THRESHOLD
from driftway.store.results import (
    LeaseLost,
    ResultReady,
)
from driftway.store.writes import turns
from driftway.store.writes.turns import Commit, LoadedRun, LoadRequest, RefusalOutcome, TurnOutcome
from driftway.worker.activities.admission import Admission
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.reporter import OutcomeReporter
from driftway.worker.context import WorkerContext
from driftway.worker.metrics import Meter
from driftway.worker.pacing import Capacity, Wakeup
from driftway.worker.workflows import commit_plan
from driftway.worker.workflows.cache import CachedRun, RunCache
from driftway.worker.workflows.state import InFlightRun
from driftway.worker.workflows.watchdog import WATCHDOG

_BUSY_RUNS = 1000
_CACHE_SIZE = 128 * MIB
_INBOX_PAGE = 1000
_LONG_REPLAYS = 16
"""Runs whose histories take several pages, and that are replayed side by side."""
_LOADED_BYTES = 32 * MIB
"""Of what has been loaded and is not yet committed."""


class WorkflowProcessor:
    def __init__(
        self, station: WorkerContext, admission: Admission, reporter: OutcomeReporter, cache: int
    ) -> None:
        self._station = station
        self._admission = admission
        self._reporter = reporter
        self._caching = cache > 0
        self._cache = RunCache(cache, _CACHE_SIZE)
        self._busy: dict[str, InFlightRun] = {}
        self._loads: Batcher[InFlightRun] = Batcher(self._load, self._load_failed)
        self._commits: Batcher[InFlightRun] = Batcher(
            self._commit, self._commit_failed, self._take_turn, around=WATCHDOG, lanes=2
        )
        self._refusals: Batcher[tuple[InFlightRun, LoadedRun, Block]] = Batcher(
            self._refuse, lambda refusal, error: self._load_failed(refusal[0], error)
        )
        self.room = Capacity(_BUSY_RUNS)
        self._bytes = Capacity(_LOADED_BYTES)
        self._replaying: set[InFlightRun] = set()
        self._to_replay: deque[InFlightRun] = deque()
        self._put_off: dict[str, bool] | None = None
        """While it is paused: the runs that were woken, and whether each is forced."""
        self.admitted = 0
        self.alarm = Wakeup()
        """Rings when a timer that this worker committed is due."""

    @property
    def idle(self) -> bool:
        return not self._busy

    def has(self, run: str) -> bool:
        return run in self._busy or run in self._cache

    def wake(self, id: str, forced: bool = False) -> None:
        if (run := self._busy.get(id)) is not None:
            run.woken = True
            run.forced |= forced
        elif (put_off := self._put_off) is not None:
            if len(put_off) < _BUSY_RUNS:  # A sweep finds the rest.
                put_off[id] = forced or put_off.get(id, False)
        else:
            run = self._admit(id)
            run.forced = forced
            self._loads.add(run)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Take up no other run, and let go of the busy ones once their results are committed."""
        put_off = self._put_off = {}
        try:
            with self.room.shut():
                yield
        finally:
            self._put_off = None
        for id, forced in put_off.items():
            self.wake(id, forced)

    def put_on_trial(self, id: str) -> None:
        known = self._busy.get(id)
        run = known or self._admit(id)
        run.tried = run.woken = run.forced = True
        if known is None:
            self._loads.add(run)

    def on_trial(self, id: str) -> bool:
        return id in self._busy and self._busy[id].tried

    def deliver(self, result: ActivityTask) -> None:
        """Take the outcome of an activity that ran here. It rides in the run's next commit."""
        if (run := self._busy.get(result.run)) is not None:
            run.results.append(result)
        else:
            run = self._admit(result.run)
            run.results.append(result)
            self._go_on(run)

    def close(self) -> None:
        for batches in (self._loads, self._commits, self._refusals):
            batches.abandon()
        for run in self._busy.values():
            run.drop_copy()
        self._cache.clear()

    def _admit(self, id: str) -> InFlightRun:
        run = self._busy[id] = InFlightRun(id, self._cache.take(id))
        self.room.free -= 1
        self.admitted += 1
        return run

    def _go_on(self, run: InFlightRun) -> None:
        copy, station = run.copy, self._station
        if run.weight or self._replaying:
            self._unload(run)
        resting = station.status.draining or (self._put_off is not None and not run.tried)
        if run.results and copy is not None and not run.woken:
            self._commits.add(run)
        elif run.results or (run.woken and not resting):
            self._loads.add(run)
        else:
            del self._busy[run.id]
            self.room.give_back()
            if run.woken and not station.status.draining:
                self.wake(run.id, run.forced)
            elif run.woken and copy is not None:
                station.outbox.publish(copy.row.queue, copy.row.marker, run.id)
            if copy is not None:
                self._cache.keep(copy)

    def _unload(self, run: InFlightRun) -> None:
        self._bytes.give_back(run.weight)
        run.weight = 0
        self._replaying.discard(run)
        self._replay_more()

    def _replay_more(self) -> None:
        while self._to_replay and len(self._replaying) < _LONG_REPLAYS:
            run = self._to_replay.popleft()
            self._replaying.add(run)
            self._loads.add(run)

    def _start_over(self, run: InFlightRun) -> None:
        run.drop_copy()
        run.woken = run.forced = True
        self._go_on(run)

    def _let_go(self, run: InFlightRun) -> None:
        """This worker takes no turn. The results go to the inbox, for whoever does."""
        run.drop_copy()
        results, run.results = run.results, []
        for result in results:
            self._reporter.report(result)
        self._go_on(run)

    async def _load(self, batch: list[InFlightRun]) -> None:
        station, wants = self._station, []
        budget = await self._bytes.wait()
        for run in batch:
            run.woken = False
            known = 0 if run.copy is None else run.copy.seq
            forced = run.forced or bool(run.results)
            wants.append(LoadRequest(run.id, known, forced, None if run.whole else _INBOX_PAGE))
        asked_at = time.monotonic()
        found = await turns.load(station.database, wants, budget)
        rows = {row.id: row for row in found}
        if found:
            station.clock.observe(found[0].now, asked_at)
        await station.definitions.prepare(rows.values())
        for row in rows.values():
            if row.status == "running" and not self._can_move(row):
                refused = row.refused or ()
                others = [m for m in await station.fleet.members() if m.code not in refused]
                station.dispatcher.hand_off(
                    others, row.queue, row.marker, StreamEntry([row.id]), row.type
                )
        with WATCHDOG:
            for run in batch:
                try:
                    if run.id in rows or not (found and found[-1].cut):
                        self._loaded(run, rows.get(run.id))
                    else:
                        self._loads.add(run)
                except Exception as error:
                    self._load_failed(run, error)  # A retry of the batch would move others twice.

    def _can_move(self, row: LoadedRun) -> bool:
        member = self._station.member
        return (
            row.type in self._station.app.workflows
            and member.serves(row.queue, row.marker)
            and member.code not in (row.refused or ())
        )

    def _loaded(self, run: InFlightRun, row: LoadedRun | None) -> None:
        if row is None or row.status != "running" or not self._can_move(row):
            self._let_go(run)
            return
        if row.crashes > CRASH_THRESHOLD and not run.tried:
            self._let_go(run)
            return
        if not (row.start or row.inbox or run.results or run.forced or row.block):
            if run.copy is not None and run.copy.seq != row.seq:
                run.drop_copy()
            self._go_on(run)
            return
        copy = run.copy = self._station.definitions.copy_for(row, run.copy)
        try:
            complete = copy.catch_up(row)
        except Blocked as blocked:
            self._refusals.add((run, row, blocked.block))
            return
        if complete:
            run.fresh = row.read + len(row.inbox or ()) == row.sent
            run.forced &= run.woken
            run.weight = row.weight
            self._bytes.free -= row.weight
            self._commits.add(run)
            return
        run.forced = True
        if run in self._replaying:
            self._loads.add(run)
            return
        if len(self._replaying) >= _LONG_REPLAYS:
            run.drop_copy()  # A thousand of them, each half built, would have no bound.
        self._to_replay.append(run)
        self._replay_more()

    def _load_failed(self, run: InFlightRun, error: Exception) -> None:
        log().error("A run could not be loaded", run=run.id, exc_info=error)
        run.woken = False  # Its due time brings it back.
        self._let_go(run)

    def _take_turn(self, run: InFlightRun) -> int | None:
        """Runs as the batch is put together, so that the turn has every result up to then."""
        copy, station = run.copy, self._station
        assert copy is not None
        riding, execution = run.results, copy.execution
        if station.meter is not None:
            run.began = time.monotonic()
        try:
            adopted = not station.status.marker_retired and commit_plan.adopt(
                copy.row, station.member.marker
            )
            inputs = commit_plan.inputs_of(copy)
            generation = copy.row.generation
            inputs += [task.outcome for task in riding if task.generation == generation]
            events: list[Event] = copy.call(
                execution.advance,
                station.clock.now(),
                inputs,
                # A message that is waiting beats a deadline, so timers wait for the whole inbox.
                timers=run.fresh,
                cancel_first=run.cancel_first,
            )
            commit, ready = commit_plan.plan(copy, events, [task.key for task in riding])
        except CancelMissed:
            run.cancel_first = True
        except Blocked as blocked:
            row = copy.row
            unseen = row.read + len(row.inbox or ()) < row.sent
            if run.whole or not unseen or blocked.block.error != LimitError.__name__:
                self._refusals.add((run, row, blocked.block))
                return None
            run.whole = True  # A cancel may lie further on, and would take it past the limit.
        else:
            commit.adopted, run.events = adopted, len(events)
            run.commit, run.riding, run.results, run.fresh = commit, riding, [], False
            for new, call in ready:
                task = self._admission.reserve(new, call, copy.row.workflow_id, self.deliver)
                if task is not None:
                    new.leased = True
                    run.leased.append(task)
            return len(commit.events or "")
        # Not in the handlers: the code that unwinds here would see their exception as its context.
        self._start_over(run)
        return None

    async def _commit(self, batch: list[InFlightRun]) -> None:
        station = self._station
        commits = {run.id: run.commit for run in batch if run.commit is not None}
        result = await turns.commit(station.database, station.member.id, list(commits.values()))
        if isinstance(result, LeaseLost):
            station.status.end()
            return
        if result.marker_retired:
            station.status.set_marker_retired(True)
        for each in result.notifications:
            if type(each) is ResultReady and each.run in commits:
                station.outbox.notify(each, _body_for(each, commits[each.run]))
            else:
                station.dispatcher.dispatch([each])
        if station.status.ended.is_set():
            return
        for run in batch:
            if result.withheld:
                self._withhold(run, result.withheld)
            match outcome := result.outcomes[run.id]:
                case TurnOutcome.COMMITTED | TurnOutcome.COMMITTED_WITH_MORE_INPUT:
                    run.woken |= outcome is TurnOutcome.COMMITTED_WITH_MORE_INPUT
                    self._won(run)
                case TurnOutcome.CONFLICT | TurnOutcome.UNREAD_MESSAGES:
                    run.whole |= outcome is TurnOutcome.UNREAD_MESSAGES
                    self._take_back(run)
                    self._start_over(run)
                case _:
                    assert_never(outcome)

    def _withhold(self, run: InFlightRun, keys: set[str]) -> None:
        """These tasks were not leased here after all. They are offered like any others."""
        assert run.commit is not None
        self._admission.unreserve(task for task in run.leased if task.key in keys)
        run.leased = [task for task in run.leased if task.key not in keys]
        for new in run.commit.tasks:
            new.leased &= new.key not in keys

    def _won(self, run: InFlightRun) -> None:
        copy, commit, station = run.copy, run.commit, self._station
        assert copy is not None and commit is not None
        if station.meter is not None:
            _measure(station.meter, copy, commit, time.monotonic() - run.began)
        self._admission.committed(run.riding, run.leased)
        run.commit, run.riding, run.leased = None, [], []
        run.whole = run.cancel_first = run.tried = False
        for new in commit.tasks:
            if not new.leased:
                station.outbox.publish(new.queue, new.marker, new.key, new.name)
        row = copy.row
        row.read, row.inbox, row.start = commit.read_to, None, None
        if commit.events is not None:
            copy.grow(run.events, commit.events)
            row.seq = copy.seq
            if copy.events % HISTORY_WARNING < run.events and not copy.execution.closed:
                log().warning(
                    "A run's history is long; it should call continue_as_new()",
                    workflow_id=row.workflow_id,
                    workflow_type=row.type,
                    events=copy.events,
                    limit=HISTORY_EVENTS,
                )
        if commit.wake_at is not None:
            if (delay := commit.wake_at - station.clock.now()) > 0:
                self.alarm.expect(delay)
            else:
                run.woken = run.forced = True
        if station.interceptors is not None and copy.execution.closed:
            station.interceptors.run_closed(copy.closed_as(commit.status or "continued"))
        if copy.execution.closed or not self._caching:
            run.drop_copy()
        self._go_on(run)

    def _take_back(self, run: InFlightRun) -> None:
        self._admission.unreserve(run.leased)
        run.results[:0] = run.riding
        run.commit, run.riding, run.leased = None, [], []

    def _commit_failed(self, run: InFlightRun, error: Exception) -> None:
        assert run.copy is not None
        what = "The turn failed" if run.commit is None else "Postgres refused the turn"
        self._take_back(run)
        cause = LimitError(f"{what}: {error}. Mend that, then repair the run.")
        blocked = run.copy.blocked(error if isinstance(error, SealedError) else cause)
        self._refusals.add((run, run.copy.row, blocked.block))

    async def _refuse(self, batch: list[tuple[InFlightRun, LoadedRun, Block]]) -> None:
        station = self._station
        refusals = [(row, block) for _, row, block in batch]
        outcomes, notifications = await turns.refuse(
            station.database, station.member.code, refusals
        )
        station.dispatcher.dispatch(notifications)
        for run, row, block in batch:
            if outcomes[run.id] is RefusalOutcome.CONFLICT:
                self._start_over(run)
                continue
            log().error(
                "A run is blocked"
                if outcomes[run.id] is RefusalOutcome.BLOCKED
                else "A run is left to other code",
                workflow_id=row.workflow_id,
                workflow_type=row.type,
                cause=str(block),
            )
            self._let_go(run)


def _measure(meter: Meter, copy: CachedRun, commit: Commit, seconds: float) -> None:
    workflow = copy.row.type
    meter.turn(workflow, seconds)
    for change_id, version in copy.execution.take_decisions():
        meter.count("version_decisions", workflow, change_id, str(version))
    if copy.execution.closed:
        meter.count("runs_closed", workflow, commit.status or "continued")


def _body_for(ready: ResultReady, commit: Commit) -> str | None:
    if ready.message_id is None:
        return commit.outcome
    replies = commit.extras.replies if commit.extras is not None else ()
    return next((reply.body for reply in replies if reply.id == ready.message_id), None)
