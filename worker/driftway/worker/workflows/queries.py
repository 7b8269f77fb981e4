"""Answering queries. They use copies of their own, so that a handler cannot disturb a turn."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Raw

from driftway.model.envelopes import SealedError
from driftway.model.errors import UsageError
from driftway.model.failures import Failure, failure_of
from driftway.model.limits import MIB
from driftway.model.status import decode_block
from driftway.replay import Blocked
from driftway.routing.messages import QueryRequest, QueryResponse
from driftway.store.batcher import Batcher
from driftway.store.constants import CRASH_THRESHOLD
from driftway.store.writes import turns
from driftway.store.writes.turns import LoadedRun, LoadRequest
from driftway.worker.context import WorkerContext
from driftway.worker.workflows.cache import CachedRun, RunCache
from driftway.worker.workflows.watchdog import WATCHDOG

_CACHED_RUNS = 200
_CACHE_SIZE = 32 * MIB
_LONGEST_PAUSE = 0.05
_MOST_PAUSES = 1200


@dataclass(slots=True)
class _Question:
    ask: QueryRequest
    sent: int | None = None
    """The last message that had been accepted when it was asked."""
    pauses: int = 0


class QueryExecutor:
    def __init__(self, station: WorkerContext, wake: Callable[[str], None], cache: int) -> None:
        self._station = station
        self._wake = wake
        self._cache = RunCache(min(cache, _CACHED_RUNS), _CACHE_SIZE)
        self._questions: Batcher[_Question] = Batcher(self._answer_all, self._failed)
        self._closed = False

    def hear(self, ask: QueryRequest) -> None:
        try:
            self._add(_Question(ask.opened(self._station.database.seals)))
        except SealedError as error:
            failure = Failure(type(error).__name__, f"A worker cannot read the query. {error}")
            self._station.outbox.post(ask.asker, QueryResponse(ask.id, "misuse", failure=failure))

    def close(self) -> None:
        self._closed = True
        self._questions.abandon()
        self._cache.clear()

    def _add(self, question: _Question) -> None:
        if not self._closed:
            self._questions.add(question)

    def _reply(self, question: _Question, answer: QueryResponse) -> None:
        self._station.outbox.post(question.ask.asker, answer.sealed(self._station.database.seals))

    def _failed(self, question: _Question, error: Exception) -> None:
        self._reply(question, QueryResponse(question.ask.id, "failed", failure=failure_of(error)))

    async def _answer_all(self, batch: list[_Question]) -> None:
        station = self._station
        asked: dict[str, list[_Question]] = {}
        for question in batch:
            asked.setdefault(question.ask.run, []).append(question)
        copies = {run: self._cache.take(run) for run in asked}
        try:
            while asked:
                wants = [
                    LoadRequest(r, copy.seq if (copy := copies[r]) else 0, True, 0) for r in asked
                ]
                rows = await turns.load(station.database, wants, _CACHE_SIZE)
                pending, asked = asked, {}
                if rows and rows[-1].cut:
                    asked = {run: pending[run] for run in pending.keys() - {r.id for r in rows}}
                with WATCHDOG:
                    for row in rows:
                        if not self._answer_run(row, copies, pending[row.id]):
                            asked[row.id] = pending[row.id]
        finally:
            for copy in copies.values():
                if copy is not None:
                    self._cache.keep(copy)

    def _answer_run(
        self, row: LoadedRun, copies: dict[str, CachedRun | None], questions: list[_Question]
    ) -> bool:
        """False if there is more history to load."""
        copy = copies[row.id] = self._station.definitions.copy_for(row, copies[row.id])
        left = questions[::-1]
        try:
            if row.block is not None and row.crashes > CRASH_THRESHOLD:
                # Replaying it could kill this worker, and then each one that is asked next.
                raise Blocked(copy.seals.show(decode_block, row.block))
            if not copy.catch_up(row):
                return False
            while left:
                self._answer(copy, left[-1])
                left.pop()
                if copy.execution.spoiled:
                    copy.discard()  # The handler changed it, and no later query may see that.
                    copies[row.id] = None
                    while left:
                        self._add(left.pop())
        except Blocked as blocked:
            copy.discard()
            copies[row.id] = None
            for question in left:
                self._reply(
                    question, QueryResponse(question.ask.id, "blocked", block=blocked.block)
                )
        return True

    def _answer(self, copy: CachedRun, question: _Question) -> None:
        row, ask = copy.row, question.ask
        if question.sent is None:
            question.sent = row.sent
        behind = row.read < question.sent or row.start is not None
        if behind and row.status == "running":
            self._wake(row.id)
            question.pauses += 1
            if question.pauses < _MOST_PAUSES:
                pause = min(0.001 * question.pauses, _LONGEST_PAUSE)
                asyncio.get_running_loop().call_later(pause, self._add, question)
        elif behind and row.block is not None:
            block = copy.seals.show(decode_block, row.block)
            self._reply(question, QueryResponse(ask.id, "blocked", block=block))
        elif row.start is not None:
            state = "is delayed" if row.status == "delayed" else "closed before its code ran"
            cause = f"Run {row.workflow_id} {state}, so it has no state to query."
            self._reply(
                question, QueryResponse(ask.id, "misuse", failure=Failure("UsageError", cause))
            )
        else:
            self._reply(question, _ask(copy, ask))


def _ask(copy: CachedRun, ask: QueryRequest) -> QueryResponse:
    execution = copy.execution
    try:
        answer = QueryResponse(
            ask.id, "result", Raw(copy.call(execution.query, ask.name, ask.args))
        )
    except Blocked:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        misuse = isinstance(error, UsageError)
        answer = QueryResponse(ask.id, "misuse" if misuse else "failed", failure=failure_of(error))
    if execution.block is not None:
        raise Blocked(execution.block)
    return answer
