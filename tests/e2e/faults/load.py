"""The callers: they start runs and send messages, and record every answer that they get."""

import asyncio
import base64
import itertools
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from driftway.client import (
    NoWorkerError,
    RunBlockedError,
    RunClosedError,
    RunFailedError,
    RunNotFoundError,
    UnavailableError,
)
from driftway.model.limits import INLINE_BYTES
from tests.e2e.faults.losses import Losses

_STEPS = {"quick": 10, "far": 3, "timer": 2, "slow": 2, "plain": 1, "flaky": 1}
_TYPES = {
    "Chain": 42,
    "Scroll": 3,
    "Approval": 15,
    "Booking": 15,
    "Fan": 9,
    "Parent": 8,
    "Mailbox": 8,
}


@dataclass(slots=True)
class Acknowledged:
    """One start, and what its caller received afterwards."""

    type: str
    expected: int | str | None
    """The result, if it completes. A mailbox's result is checked against `sent`."""
    statuses: tuple[str, ...] = ("completed",)
    marker: str | None = None
    """The compatibility marker that the rollout must give it."""
    at: float = 0
    sent: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each sender's acknowledged messages, in order, with the time of each acknowledgement."""
    cancelled_at: float | None = None
    received: object = None
    """The result, or the error."""
    received_at: float = 0
    streamed: list[int] | None = None
    """The cursors that a live reader of its stream saw, if it had one."""


async def retrying(call):
    """Repeat a call that is safe to repeat, until the servers answer."""
    while True:
        try:
            return await call()
        except UnavailableError:
            await asyncio.sleep(0.1)


class Load:
    def __init__(self, client, seed):
        self.acknowledged = {}
        self.in_doubt = 0
        """How many starts failed. Each of those runs may or may not exist."""
        self.wrong_replies = []
        self.finished = 0
        self.promoted = None
        self.losses = Losses()
        self._probes = itertools.count()
        self._client = client
        self._seed = seed
        self._waiting = []

    async def _start(self, id, start, *args, **options):
        try:
            run = await self._client.start(start.type, *args, id=id, **options)
        except UnavailableError:
            self.in_doubt += 1
            return None
        self.acknowledged[id], start.at = start, time.time()
        return run

    async def _start_until_acknowledged(self, name, start, *args, compatibility=None, **options):
        for tries in itertools.count():
            start.marker = None if compatibility else self.promoted
            id = f"{name}-{tries}"
            if run := await self._start(id, start, *args, compatibility=compatibility, **options):
                return run
        return None

    async def _finish(self, run):
        try:
            received = await retrying(run.result)
        except (RunFailedError, RunBlockedError, RunNotFoundError) as error:
            received = error.with_traceback(None)
        start = self.acknowledged[run.id]
        start.received, start.received_at = received, time.time()
        self.finished += 1

    async def _follow(self, run):
        seen = self.acknowledged[run.id].streamed = []

        async def read():
            async for item in run.stream(after=seen[-1] if seen else None):
                seen.append(item.cursor)

        with suppress(RunNotFoundError):
            await retrying(read)

    async def start_approvals(self, count):
        """Runs that stay open on build a until `approve`, so that an upgrade has some to move."""
        notes = {f"approval-{n}": Acknowledged("Approval", 1) for n in range(count)}
        self._waiting = await asyncio.gather(*(self._start(*pair, True) for pair in notes.items()))

    async def approve(self):
        await asyncio.gather(*map(self._approve, self._waiting))

    async def _approve(self, run):
        await retrying(lambda: run.signal("approve", message_id="approve"))
        await self._finish(run)

    async def probe(self, queue, marker, on_step):
        """Take a run through activities, a query and a signal. Only Redis can carry the query."""
        name, start = f"probe-{next(self._probes)}", Acknowledged("Approval", 1)
        run = await self._start_until_acknowledged(
            name, start, True, compatibility=marker, queue=queue
        )
        on_step("starts")
        approved = None
        while approved is None:
            with suppress(NoWorkerError):
                approved = await retrying(lambda: run.query("is_approved", timeout=1))
        if approved:
            self.wrong_replies.append(f"{run.id}: a query saw a signal that was never sent")
        on_step("queries")
        await self._approve(run)
        on_step("results")

    async def one_large(self, number):
        """Like `one`, with a payload of up to the limit, which does not compress."""
        rng = random.Random(f"{self._seed}:{number}")
        size = rng.randrange(INLINE_BYTES // 20, 2 * INLINE_BYTES)
        payload = base64.b64encode(rng.randbytes(size))[:size].decode()
        start = Acknowledged("Bulk", payload)
        await self._finish(await self._start_until_acknowledged(f"run-{number}", start, payload))

    async def keep_ledger(self, number, stop):
        """Send messages to one run until `stop` is set, and then end it."""
        rng, start = random.Random(f"{self._seed}:ledger:{number}"), Acknowledged("Ledger", None)
        run = await self._start_until_acknowledged(f"ledger-{number}", start, [])
        numbers = itertools.takewhile(lambda _: not stop.is_set(), itertools.count())
        await self._send(run, start, "x", rng.random(), numbers, longest_pause=2)
        await retrying(lambda: run.signal("put", "end", message_id="end"))
        await self._finish(run)

    async def one(self, number):
        """Take one workflow from start to result. The seed and the number decide what it does."""
        rng = random.Random(f"{self._seed}:{number}")
        [type] = rng.choices(list(_TYPES), list(_TYPES.values()))
        steps = rng.choices(list(_STEPS), list(_STEPS.values()), k=rng.randint(1, 3))
        start, args, intended_end = Acknowledged(type, len(steps)), [steps], None
        if type == "Approval":
            start.expected, args = 1, [False]
        elif type == "Mailbox":
            start.expected, args = None, [[], rng.randrange(3)]
        elif type == "Booking":
            intended_end = rng.choice(["completed", "failed", "cancelled"])
            start.statuses = (
                ("completed", "cancelled") if intended_end == "cancelled" else (intended_end,)
            )
            start.expected, args = 1, [intended_end == "failed"]
        # Some name their build, so that both have work before the rollout and after it.
        chosen = rng.choice(["a", "b", None, None, None])
        name = f"run-{number}"
        rank = {
            "priority": rng.choice([0, 0, 0, -5, 5]),
            "limit_key": rng.choice([None, None, "t"]),
        }
        run = await self._start_until_acknowledged(name, start, *args, compatibility=chosen, **rank)
        if type == "Mailbox":
            senders = (self._send(run, start, name, rng.random()) for name in "xy")
            await asyncio.gather(*senders, self._follow(run))
        elif type == "Fan":
            await self._follow(run)
        elif intended_end == "cancelled":
            await asyncio.sleep(rng.random() * 0.3)
            with suppress(RunClosedError, RunNotFoundError):
                await retrying(run.cancel)
                start.cancelled_at = time.time()
        await self._finish(run)

    async def _send(self, run, start, sender, seed, numbers=range(5), longest_pause=0.03):
        rng, sent = random.Random(seed), start.sent.setdefault(sender, {})
        for number in numbers:
            message = f"{sender}{number}"
            call, handler = (run.update, "echo") if rng.random() < 0.25 else (run.signal, "put")
            try:
                reply = await retrying(partial(call, handler, message, message_id=message))
            except (RunClosedError, RunBlockedError, RunNotFoundError):
                return
            if handler == "echo" and reply[-1] != message:
                self.wrong_replies.append(f"{run.id}: {message} was answered with {reply!r}")
            sent[message] = time.time()
            await asyncio.sleep(rng.random() * longest_pause)
