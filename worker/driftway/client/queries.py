"""Send a query to a worker over Redis, and wait for its response."""

import asyncio
import random

import anyio
from msgspec import Raw

from driftway.client.errors import NoWorkerError, QueryFailedError, no_worker_advice, run_blocked
from driftway.model.envelopes import PayloadEnvelope
from driftway.model.errors import UsageError
from driftway.model.ids import new_id
from driftway.model.stacks import STACK_QUERY
from driftway.routing import channels
from driftway.routing.connection import RedisConnection, RedisServer
from driftway.routing.fleet import FleetView, capable
from driftway.routing.messages import QueryRequest, QueryResponse, encode
from driftway.store.reads.run_rows import RunRow
from driftway.store.writes.workers import WorkerInfo

_TRY_NEXT_WORKER_SECONDS = 2.0
_RESEND_SECONDS = 0.2


class QuerySender:
    """Owns a client's pending queries. `Run.query` asks, and `Connection` delivers responses."""

    def __init__(
        self, server: RedisServer, fleet: FleetView, client_id: str, envelope: PayloadEnvelope
    ) -> None:
        self._envelope = envelope
        self._server = server
        self._allowance = channels.Allowance()
        self._link = RedisConnection(server)
        self._fleet = fleet
        self._client_id = client_id
        self._pending: dict[
            str, tuple[WorkerInfo, asyncio.Queue[tuple[WorkerInfo, QueryResponse]]]
        ] = {}

    def on_response(self, response: QueryResponse) -> None:
        if asked := self._pending.get(response.id):
            asked[1].put_nowait((asked[0], response))

    async def ask(self, run: RunRow, name: str, args: Raw) -> Raw:
        """Return a query's result. It is asked again if a failover may have lost it."""
        while (result := await self._ask_workers(run, name, args)) is None:
            await anyio.sleep(_RESEND_SECONDS)
        return result

    async def _ask_workers(self, run: RunRow, name: str, args: Raw) -> Raw | None:
        """Try compatible workers in turn, until one whose code can replay the run responds."""
        unsubscribed = False
        responses: asyncio.Queue[tuple[WorkerInfo, QueryResponse]] = asyncio.Queue()
        asked: dict[str, str] = {}
        unable_by_digest: dict[str, QueryResponse] = {}
        outstanding = 0
        try:
            while True:
                if worker := await self._choose(run, asked, unable_by_digest):
                    id = asked[worker.id] = new_id()
                    self._pending[id] = worker, responses
                    if not await self._send(
                        worker, QueryRequest(id, self._client_id, run.chain, name, args)
                    ):
                        unsubscribed = True
                        continue
                    outstanding += 1
                elif not outstanding:
                    if unsubscribed and self._server.settling:
                        return None
                    unable = list(unable_by_digest.values())
                    if name == STACK_QUERY and unable:
                        return _partial_stack(run, unable)
                    raise _error_for(run, name, unable)
                try:
                    worker, response = await asyncio.wait_for(
                        responses.get(), _TRY_NEXT_WORKER_SECONDS
                    )
                except TimeoutError:
                    if self._server.settling:
                        return None
                    continue
                outstanding, response = outstanding - 1, response.decoded(self._envelope)
                if response.kind == "result":
                    return response.result
                if response.kind == "failed":
                    raise _error_for(run, name, [response])
                unable_by_digest[worker.code] = response
        finally:
            for id in asked.values():
                del self._pending[id]

    async def _choose(
        self, run: RunRow, asked: dict[str, str], unable_by_digest: dict[str, QueryResponse]
    ) -> WorkerInfo | None:
        for fresh in (False, True):
            live = await self._fleet.live_workers(fresh=fresh)
            compatible = capable(live, run.queue, run.marker, workflow=run.type)
            if untried := [
                m for m in compatible if m.id not in asked and m.code not in unable_by_digest
            ]:
                # Pick the same worker for every query of a run, so that it has the run cached.
                return random.Random(run.chain).choice(untried) if len(untried) > 1 else untried[0]
        return None

    async def _send(self, worker: WorkerInfo, request: QueryRequest) -> bool:
        """Return whether the worker was subscribed to its channel."""
        data = encode([request.encoded(self._envelope)])
        stored = not self._allowance.take(worker.id, len(data))
        return await channels.send(self._link, worker.id, data, stored=stored)

    async def close(self) -> None:
        await self._link.close()


def _partial_stack(run: RunRow, responses: list[QueryResponse]) -> Raw:
    """No worker replayed the whole history, so return the stack where one of them stopped."""
    for response in responses:
        if response.result != Raw(b"null"):
            return response.result
    if any(r.failure and r.failure.type == "UsageError" for r in responses):
        raise NoWorkerError(
            f"The workers of run {run.workflow_id} have an older Driftway, which cannot report a "
            "stack. Upgrade them, or use `dw workflow:replay`."
        )
    raise _error_for(run, STACK_QUERY, responses)


def _error_for(run: RunRow, name: str, responses: list[QueryResponse]) -> Exception:
    for response in responses:
        if response.failure is not None and response.kind == "misuse":
            return UsageError(response.failure.message)
        if response.failure is not None:
            return QueryFailedError(
                f"The query {name!r} raised {response.failure}", response.failure
            )
    for response in responses:
        if response.block is not None:
            return run_blocked(run.workflow_id, response.block)
    return NoWorkerError(f"Run {run.workflow_id} cannot be queried. {no_worker_advice(run)}")
