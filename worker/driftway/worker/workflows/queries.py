"""Answering queries, from executions that are separate from those that take turns."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from driftway.model.envelopes import PayloadEnvelope, SealedError
from driftway.model.errors import UsageError
from driftway.model.failures import Failure, failure_of
from driftway.model.stacks import STACK_QUERY
from driftway.model.status import decode_block
from driftway.replay import Blocked
from driftway.routing.messages import QueryRequest, QueryResponse
from driftway.routing.publisher import Publisher
from driftway.store.batcher import Batcher
from driftway.store.constants import CRASH_THRESHOLD
from driftway.store.writes.turns import LoadedRun
from driftway.worker.memory_budget import MemoryBudget
from driftway.worker.workflows.cache import CachedRun, RunCache
from driftway.worker.workflows.loader import RunLoader, request_for
from driftway.worker.workflows.watchdog import WATCHDOG

_MAX_CACHED_RUNS = 200
_LONGEST_PAUSE = 0.05
_ADMISSION_RETRIES = 40
_MAX_RETRIES = 1200
_MAX_STACK_RETRIES = 45
"""About a second. A run that is not reading its inbox is just the kind whose stack is wanted."""


@dataclass(slots=True)
class _PendingQuery:
    request: QueryRequest
    sent: int | None = None
    """The run's last inbox entry when the query was first tried. The answer must reflect it."""
    retries: int = 0


class QueryExecutor:
    """Answers the queries that `WorkerSession` receives on its channel.

    It owns a cache of its own, so that a handler that changes state cannot affect a turn. A query
    of a run with unread messages wakes the run, and is retried until a turn has read them.
    """

    def __init__(
        self,
        loader: RunLoader,
        publisher: Publisher,
        envelope: PayloadEnvelope,
        wake: Callable[[str], None],
        cache_size: int,
        memory: MemoryBudget,
    ) -> None:
        self._loader = loader
        self._publisher = publisher
        self._envelope = envelope
        self._wake = wake
        self._cache = RunCache(min(cache_size, _MAX_CACHED_RUNS), memory.query_cache)
        self._load_bytes = memory.batch
        self._pending: Batcher[_PendingQuery] = Batcher(self._answer_batch, self._on_error)
        self._closed = False

    def submit(self, request: QueryRequest) -> None:
        try:
            self._add(_PendingQuery(request.decoded(self._envelope)))
        except SealedError as error:
            failure = Failure(type(error).__name__, f"A worker cannot read the query. {error}")
            self._publisher.post(
                request.asker, QueryResponse(request.id, "misuse", failure=failure)
            )

    def close(self) -> None:
        self._closed = True
        self._pending.abandon()
        self._cache.clear()

    def _add(self, query: _PendingQuery) -> None:
        if not self._closed:
            self._pending.add(query)

    def _reply(self, query: _PendingQuery, response: QueryResponse) -> None:
        self._publisher.answer(query.request.asker, response.encoded(self._envelope))

    def _on_error(self, query: _PendingQuery, error: Exception) -> None:
        self._reply(query, QueryResponse(query.request.id, "failed", failure=failure_of(error)))

    async def _answer_batch(self, batch: list[_PendingQuery]) -> None:
        remaining: dict[str, list[_PendingQuery]] = {}
        for query in batch:
            remaining.setdefault(query.request.run, []).append(query)
        cached = {run: self._cache.take(run) for run in remaining}
        try:
            while remaining:
                requests = [
                    request_for(run, cached[run], forced=True, entries=0) for run in remaining
                ]
                rows = await self._loader.load(requests, self._load_bytes)
                queries, remaining = remaining, {}
                if rows and rows[-1].truncated:
                    missing = queries.keys() - {row.id for row in rows}
                    remaining = {run: queries[run] for run in missing}
                for row in rows:
                    if not await self._replay_and_answer(row, cached, queries[row.id]):
                        remaining[row.id] = queries[row.id]
                    elif (answered := cached.pop(row.id)) is not None:
                        self._cache.keep(answered)  # Now, so that the cache's limit applies.
        finally:
            for each in cached.values():
                if each is not None:
                    self._cache.keep(each)

    async def _replay_and_answer(
        self, row: LoadedRun, cached: dict[str, CachedRun | None], queries: list[_PendingQuery]
    ) -> bool:
        """Answer one run's queries. Return False if more history must be loaded first."""
        run = cached[row.id] = self._loader.cached_run_for(row, cached[row.id])
        while True:
            with WATCHDOG:
                if self._answer_run(run, row, cached, queries):
                    return True
            if not (blobs := run.blobs_to_replay(self._load_bytes)):
                return False
            await self._loader.load_blobs(run, blobs)

    def _answer_run(
        self,
        run: CachedRun,
        row: LoadedRun,
        cached: dict[str, CachedRun | None],
        queries: list[_PendingQuery],
    ) -> bool:
        unanswered = queries[::-1]
        try:
            if row.block is not None and row.crashes > CRASH_THRESHOLD:
                # Replaying a quarantined run could crash this worker, then each one asked next.
                raise Blocked(self._envelope.show(decode_block, row.block))
            if not run.catch_up(row):
                return False
            while unanswered:
                self._answer(run, unanswered[-1])
                unanswered.pop()
                if run.execution.changed_by_query:
                    run.discard()  # The handler changed the state, and no later query may see that.
                    cached[row.id] = None
                    while unanswered:
                        self._add(unanswered.pop())
        except Blocked as blocked:
            for query in unanswered:
                response = QueryResponse(query.request.id, "blocked", block=blocked.block)
                if query.request.name == STACK_QUERY:
                    stack = replace(run.execution.stack(), block=blocked.block, replayed=False)
                    response = replace(response, result=Raw(encode(stack)))
                self._reply(query, response)
            run.discard()
            cached[row.id] = None
        return True

    def _answer(self, run: CachedRun, query: _PendingQuery) -> None:
        row, request = run.row, query.request
        if query.sent is None:
            query.sent = row.sent
        # A paused run reads no messages, so it answers from the state that it was paused in.
        behind = (row.read < query.sent and not row.paused) or row.start is not None
        # A run that awaits admission looks delayed until a sweep has seen it.
        unswept = row.status == "delayed" and row.limit_key and query.retries < _ADMISSION_RETRIES
        will_catch_up = behind and (row.status == "running" or unswept) and not row.paused
        if request.name == STACK_QUERY and not (
            will_catch_up and query.retries < _MAX_STACK_RETRIES
        ):
            stack = run.execution.stack()
            if row.status == "blocked" and row.block is not None:
                stack = replace(stack, block=self._envelope.show(decode_block, row.block))
            self._reply(query, QueryResponse(request.id, "result", Raw(encode(stack))))
        elif will_catch_up:
            self._wake(row.id)
            query.retries += 1
            if query.retries < _MAX_RETRIES:
                pause = min(0.001 * query.retries, _LONGEST_PAUSE)
                asyncio.get_running_loop().call_later(pause, self._add, query)
        elif behind and row.block is not None:
            block = self._envelope.show(decode_block, row.block)
            self._reply(query, QueryResponse(request.id, "blocked", block=block))
        elif row.start is not None:
            waits = "is delayed or held by a limit" if row.limit_key else "is delayed"
            state = waits if row.status == "delayed" else "closed before its code ran"
            state = "was paused before its code ran" if row.paused else state
            cause = f"Run {row.workflow_id} {state}, so it has no state to query."
            failure = Failure("UsageError", cause)
            self._reply(query, QueryResponse(request.id, "misuse", failure=failure))
        else:
            self._reply(query, _call_handler(run, request))


def _call_handler(run: CachedRun, request: QueryRequest) -> QueryResponse:
    execution = run.execution
    try:
        result = Raw(run.call(execution.query, request.name, request.args))
        response = QueryResponse(request.id, "result", result)
    except Blocked:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        misuse = isinstance(error, UsageError)
        response = QueryResponse(
            request.id, "misuse" if misuse else "failed", failure=failure_of(error)
        )
    if execution.block is not None:
        raise Blocked(execution.block)
    return response
