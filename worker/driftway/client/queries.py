"""Asking a worker to answer a query."""

import asyncio
import random

from msgspec import Raw

from driftway.client.errors import NoWorkerError, QueryFailedError, run_blocked, unserved
from driftway.model.envelopes import PayloadEnvelope
from driftway.model.errors import UsageError
from driftway.model.ids import new_id
from driftway.routing import keys
from driftway.routing.connection import Link, Redis
from driftway.routing.fleet import FleetView, capable
from driftway.routing.messages import QueryRequest, QueryResponse, encode
from driftway.store.reads.run_rows import RunRow
from driftway.store.writes.workers import WorkerInfo

_ASK_ANOTHER_SECONDS = 2.0


class Queries:
    def __init__(self, server: Redis, fleet: FleetView, asker: str, seals: PayloadEnvelope) -> None:
        self._seals = seals
        self._namespace = server.namespace
        self._link = Link(server)
        self._fleet = fleet
        self._asker = asker
        self._open: dict[
            str, tuple[WorkerInfo, asyncio.Queue[tuple[WorkerInfo, QueryResponse]]]
        ] = {}

    def answered(self, answer: QueryResponse) -> None:
        if asked := self._open.get(answer.id):
            asked[1].put_nowait((asked[0], answer))

    async def ask(self, run: RunRow, name: str, args: Raw) -> Raw:
        """Ask one worker after another, until one answers whose code can replay the run."""
        answers: asyncio.Queue[tuple[WorkerInfo, QueryResponse]] = asyncio.Queue()
        asked: dict[str, str] = {}
        unable: dict[str, QueryResponse] = {}
        awaited = 0
        try:
            while True:
                if member := await self._choose(run, asked, unable):
                    id = asked[member.id] = new_id()
                    self._open[id] = member, answers
                    if not await self._send(
                        member, QueryRequest(id, self._asker, run.chain, name, args)
                    ):
                        continue
                    awaited += 1
                elif not awaited:
                    raise _no_answer(run, name, list(unable.values()))
                try:
                    member, answer = await asyncio.wait_for(answers.get(), _ASK_ANOTHER_SECONDS)
                except TimeoutError:
                    continue
                awaited, answer = awaited - 1, answer.opened(self._seals)
                if answer.kind == "result":
                    return answer.result
                if answer.kind == "failed":
                    raise _no_answer(run, name, [answer])
                unable[member.code] = answer
        finally:
            for id in asked.values():
                del self._open[id]

    async def _choose(
        self, run: RunRow, asked: dict[str, str], unable: dict[str, QueryResponse]
    ) -> WorkerInfo | None:
        for fresh in (False, True):
            members = await self._fleet.members(fresh=fresh)
            able = capable(members, run.queue, run.marker, workflow=run.type)
            if left := [m for m in able if m.id not in asked and m.code not in unable]:
                # The same worker each time, so that it still has the run in memory.
                return random.Random(run.chain).choice(left) if len(left) > 1 else left[0]
        return None

    async def _send(self, member: WorkerInfo, ask: QueryRequest) -> bool:
        channel = keys.channel(self._namespace, member.id)
        [hearers] = await self._link.ask([("PUBLISH", channel, encode([ask.sealed(self._seals)]))])
        if isinstance(hearers, Exception):
            raise self._link.unavailable(hearers)
        return bool(hearers)

    async def close(self) -> None:
        await self._link.close()


def _no_answer(run: RunRow, name: str, answers: list[QueryResponse]) -> Exception:
    for answer in answers:
        if answer.failure is not None and answer.kind == "misuse":
            return UsageError(answer.failure.message)
        if answer.failure is not None:
            return QueryFailedError(f"The query {name!r} raised {answer.failure}", answer.failure)
    for answer in answers:
        if answer.block is not None:
            return run_blocked(run.workflow_id, answer.block)
    return NoWorkerError(f"Run {run.workflow_id} cannot be queried. {unserved(run)}")
