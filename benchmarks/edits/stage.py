"""Plays scripts against the real engine, in lockstep, so that every run's course is repeatable."""

import asyncio
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Self, assert_never

from benchmarks.edits import world
from benchmarks.edits.scenarios import WAIT, Move, Script
from benchmarks.edits.world import CALLER, Entry, World
from driftway.client import ActivityClosedError, Client, RunClosedError
from driftway.client.client import connector_of
from driftway.client.messages import send_message
from driftway.model import events as e
from driftway.model.errors import DriftwayError
from driftway.model.payloads.serializer import encode_untyped_args
from driftway.model.status import decode_block
from driftway.store.writes import clock, workers
from driftway.worker import Worker

WAIT_SECONDS = 100 * 86400
"""Longer than any timer in the corpus, however it is edited."""
EXTRA_WAITS = 12
"""How many more timers a run may wait for after its script has ended."""
PATIENCE_SECONDS = 60

# A sweep postpones the run that it claims by a little, and the corpus's timers last for hours.
# A task that is not due for a while waits for a token, or for a build that can decode it.
_WORK = """
SELECT (SELECT count(*) FROM driftway.runs
        WHERE status = 'running' AND type = ANY ($1)
          AND (start IS NOT NULL OR sent > read
               OR due_at < driftway.now() + interval '10 minutes')) AS runs,
       (SELECT count(*) FROM driftway.tasks
        WHERE name = ANY ($2)
          AND (worker IS NOT NULL OR due_at < driftway.now() + interval '1 second')) AS tasks
"""
_TIMERS = """
SELECT FROM driftway.runs WHERE status = 'running' AND type = ANY ($1) AND due_at IS NOT NULL
"""
_REPLIES = "SELECT message_id, reply FROM driftway.receipts WHERE reply IS NOT NULL"
_TURNS = "SELECT workflow_id, events FROM driftway.history JOIN driftway.runs ON id = run_id"
_RUNS = "SELECT workflow_id, type, status, outcome, block FROM driftway.runs WHERE chain IS NULL"


class Stage:
    """Owns one namespace's worker and clock, and records in `world` what its runs' callers see.

    `oldest` is the build on which a run begins if its start asks for one from before the patches.
    """

    def __init__(self, client: Client, scene: World, oldest: ModuleType | None) -> None:
        self._client = client
        self._world = scene
        self._oldest = oldest
        self._worker: Worker | None = None
        self._build: ModuleType | None = None

    async def __aenter__(self) -> Self:
        world.enter(self._world)
        self._database = await connector_of(self._client).database()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.deploy(None)

    async def deploy(self, build: ModuleType | None) -> None:
        """Stop the worker, which hands back its activities, and start one with this build."""
        if self._worker is not None:
            worker, self._worker = self._worker, None
            await worker.__aexit__()
        self._build = build
        if build is not None:
            settings = self._client.settings.keywords()
            settings["interceptors"] = [world.GenerationCounter()]
            self._worker = await Worker(build, **settings, heartbeat_ttl=3600, drain=0).__aenter__()
            await self._settle()

    async def play(self, scripts: Mapping[str, Script]) -> None:
        """Play each run's moves. Time passes only when every run has played up to its next wait."""
        left = {id: list(script) for id, script in scripts.items()}
        while left := {id: moves for id, moves in left.items() if moves}:
            if due := {id: moves.pop(0) for id, moves in left.items() if moves[0] != WAIT}:
                if early := {id: move for id, move in due.items() if move.before_patches}:
                    build = self._build
                    await self.deploy(self._oldest)
                    await self.move(early)
                    await self.deploy(build)
                await self.move({id: move for id, move in due.items() if id not in early})
            else:
                for moves in left.values():
                    del moves[0]
                await self._wait()

    async def move(self, moves: Mapping[str, Move]) -> None:
        """Make one move for each run, and let the worker, if there is one, do all that follows."""
        await asyncio.gather(*(self._send(id, move) for id, move in moves.items()))
        if self._worker is not None:
            await self._settle()

    async def finish(self) -> None:
        """Let the remaining timers fire, and record how each run has ended."""
        for _ in range(EXTRA_WAITS):
            if not await self._database.fetch(_TIMERS, list(self._worker.app.workflows)):
                break
            await self._wait()
        for id, type, status, outcome, block in await self._database.fetch(_RUNS):
            root, _, child = id.partition("/")
            record = self._world.records[root]
            if status == "blocked":
                cause = decode_block(block)
                record.faults.append(f"blocked by {cause.error}: {cause.message}")
            elif status == "running":
                record.faults.append(f"a run of {type} never ends")
            elif not child:
                record.entries.append(Entry(CALLER, status, _shown(e.decode_closing(outcome))))
        for id, events in await self._database.fetch(_TURNS):
            for event in e.decode_events(events):
                if isinstance(event, e.MessageRejected):
                    self._world.records[id].faults.append(f"the {event.kind} {event.name} was lost")

    async def _wait(self) -> None:
        await clock.skip_to(self._database, await workers.now(self._database) + WAIT_SECONDS)
        await self._worker.catch_up()
        await self._settle()

    async def _send(self, id: str, move: Move) -> None:
        record, run = self._world.records[id], self._client.run(id)
        try:
            match move.kind:
                case "start":
                    await self._client.start(move.name, *move.args, id=id)
                case "signal":
                    await run.signal(move.name, *move.args)
                case "update":
                    # `run.update` would wait for the reply, which may come after the deploy.
                    message_id = f"{id} {len(record.updates)}"
                    args = encode_untyped_args(move.args, move.name)
                    message = e.UpdateReceived(message_id, move.name, args)
                    connector = connector_of(self._client)
                    await send_message(
                        connector,
                        id,
                        None,
                        message,
                        watcher=connector.connection().id,
                        by_name=True,
                    )
                    record.updates[message_id] = move.name
                case "query":
                    # With no worker for its type, the run never ends, and `finish` says so.
                    if (await run.describe()).type in self._worker.app.workflows:
                        answer = await run.query(move.name, timeout=PATIENCE_SECONDS)
                        record.entries.append(Entry(CALLER, f"query {move.name}", _frozen(answer)))
                case "complete" if not record.token:
                    record.entries.append(Entry(CALLER, "no token was handed out", ()))
                case "complete":
                    await self._client.complete_activity(record.token, *move.args)
                case "cancel":
                    await run.cancel()
                case "wait":
                    raise ValueError("Time passes for all runs at once, so only `play` can wait.")
                case _:
                    assert_never(move.kind)
        except (RunClosedError, ActivityClosedError):
            record.entries.append(Entry(CALLER, f"{move.kind} {move.name} came too late", ()))
        except DriftwayError as error:
            record.faults.append(f"the {move.kind} {move.name} was refused: {error}")

    async def _settle(self) -> None:
        """Wait until the worker has done everything that it can do."""
        app, began, polls = self._worker.app, time.monotonic(), 0
        while True:
            held = self._world.held
            [work] = await self._database.fetch(_WORK, list(app.workflows), list(app.activities))
            if not work["runs"] and work["tasks"] == held:
                break
            if time.monotonic() - began > PATIENCE_SECONDS:
                raise TimeoutError(f"The worker has not finished its work: {dict(work)}.")
            await asyncio.sleep(0.004)
            if (polls := polls + 1) % 10 == 0:
                # Work whose notification no worker heard is swept only after half a second.
                await clock.skip_to(self._database, await workers.now(self._database) + 0.5)
                await self._worker.catch_up()
        await self._collect_replies(self._world.records.values())

    async def _collect_replies(self, records: Iterable[world.Record]) -> None:
        waiting = [(r, id) for r in records for id, name in r.updates.items() if name is not None]
        replies = dict(await self._database.fetch(_REPLIES)) if waiting else {}
        for record, id in waiting:
            if id in replies:
                name, record.updates[id] = record.updates[id], None
                reply = e.decode_reply(replies[id])
                kind = "update" if isinstance(reply, e.UpdateCompleted) else type(reply).__name__
                record.entries.append(Entry(CALLER, f"{kind} {name}", _shown(reply)))


def _shown(event: e.Closing | e.Reply) -> tuple[object, ...]:
    """Return what a caller learns from a result or a failure."""
    if isinstance(event, e.WorkflowCompleted | e.UpdateCompleted):
        return _frozen(json.loads(bytes(event.result)))
    if isinstance(event, e.WorkflowFailed | e.UpdateFailed | e.UpdateRefused):
        return (event.failure.type,)
    return ()


def _frozen(value: object) -> tuple[object, ...]:
    return tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
