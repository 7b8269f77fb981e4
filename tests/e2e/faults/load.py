"""The callers: they start runs and send messages, and record every answer that they get."""

import asyncio
import random
from dataclasses import dataclass, field
from functools import partial

from driftway.client import RunBlockedError, RunClosedError, RunFailedError, UnavailableError

_STEPS = {"quick": 10, "far": 3, "timer": 2, "slow": 2, "plain": 1, "flaky": 1}
_TYPES = {"Chain": 45, "Approval": 15, "Booking": 15, "Fan": 9, "Parent": 8, "Mailbox": 8}


@dataclass(slots=True)
class Acknowledged:
    """One start, and what its caller received afterwards."""

    type: str
    expected: int | None
    """The result, if it completes. A mailbox's result is checked against `sent`."""
    statuses: tuple[str, ...] = ("completed",)
    marker: str | None = None
    """The compatibility marker that the rollout must give it."""
    sent: dict[str, list[str]] = field(default_factory=dict)
    """Each sender's acknowledged messages, in order."""
    cancelled: bool = False
    received: object = None
    """The result, or the error."""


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
        self._client = client
        self._seed = seed
        self._waiting = []

    async def _start(self, id, start, *args, **options):
        try:
            run = await self._client.start(start.type, *args, id=id, **options)
        except UnavailableError:
            self.in_doubt += 1
            return None
        self.acknowledged[id] = start
        return run

    async def _finish(self, run):
        try:
            received = await retrying(run.result)
        except (RunFailedError, RunBlockedError) as error:
            received = error.with_traceback(None)
        self.acknowledged[run.id].received = received
        self.finished += 1

    async def start_approvals(self, count):
        """Runs that stay open on build a until `approve`, so that an upgrade has some to move."""
        notes = {f"approval-{n}": Acknowledged("Approval", 1) for n in range(count)}
        self._waiting = await asyncio.gather(*(self._start(*pair, True) for pair in notes.items()))

    async def approve(self):
        async def one(run):
            await retrying(lambda: run.signal("approve", message_id="approve"))
            await self._finish(run)

        await asyncio.gather(*map(one, self._waiting))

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
        run, tries = None, 0
        while run is None:
            start.marker = None if chosen else self.promoted
            run = await self._start(f"run-{number}-{tries}", start, *args, compatibility=chosen)
            tries += 1
        if type == "Mailbox":
            await asyncio.gather(*(self._send(run, start, name, rng.random()) for name in "xy"))
        elif intended_end == "cancelled":
            await asyncio.sleep(rng.random() * 0.3)
            try:
                await retrying(run.cancel)
                start.cancelled = True
            except RunClosedError:
                pass
        await self._finish(run)

    async def _send(self, run, start, sender, seed):
        rng, sent = random.Random(seed), start.sent.setdefault(sender, [])
        for number in range(5):
            message = f"{sender}{number}"
            call, handler = (run.update, "echo") if rng.random() < 0.25 else (run.signal, "put")
            try:
                reply = await retrying(partial(call, handler, message, message_id=message))
            except (RunClosedError, RunBlockedError):
                return
            if handler == "echo" and reply != message:
                self.wrong_replies.append(f"{run.id}: {message} was answered with {reply!r}")
            sent.append(message)
            await asyncio.sleep(rng.random() * 0.03)
