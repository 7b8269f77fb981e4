"""The callers: they start runs and send messages, and note all that they were told."""

import asyncio
import random
from dataclasses import dataclass, field

from driftway.client import RunBlockedError, RunClosedError, RunFailedError, UnavailableError

_STEPS = {"quick": 10, "far": 3, "timer": 2, "slow": 2, "plain": 1, "flaky": 1}
_TYPES = {"Chain": 45, "Approval": 15, "Booking": 15, "Fan": 9, "Parent": 8, "Mailbox": 8}


@dataclass(slots=True)
class Acknowledged:
    """One start, and what its caller heard afterwards."""

    type: str
    expected: int | None
    """The result, if it completes. A mailbox's is judged by `sent`."""
    statuses: tuple[str, ...] = ("completed",)
    marker: str | None = None
    """The marker that a rollout owes it."""
    sent: dict[str, list[str]] = field(default_factory=dict)
    """Each sender's acknowledged messages, in order."""
    cancelled: bool = False
    heard: object = None
    """The result, or the error."""


async def persist(call):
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
        """Starts that failed. Such a run may exist or not."""
        self.wrong_replies = []
        self.finished = 0
        self.promoted = None
        self._client = client
        self._seed = seed
        self._waiting = []

    async def _start(self, id, note, *args, **options):
        try:
            run = await self._client.start(note.type, *args, id=id, **options)
        except UnavailableError:
            self.in_doubt += 1
            return None
        self.acknowledged[id] = note
        return run

    async def _finish(self, run):
        try:
            heard = await persist(run.result)
        except (RunFailedError, RunBlockedError) as error:
            heard = error.with_traceback(None)
        self.acknowledged[run.id].heard = heard
        self.finished += 1

    async def start_approvals(self, count):
        """Runs that stay open on build a until `approve`, so that an upgrade has some to move."""
        notes = {f"approval-{n}": Acknowledged("Approval", 1) for n in range(count)}
        self._waiting = await asyncio.gather(*(self._start(*pair, True) for pair in notes.items()))

    async def approve(self):
        async def one(run):
            await persist(lambda: run.signal("approve", message_id="approve"))
            await self._finish(run)

        await asyncio.gather(*map(one, self._waiting))

    async def one(self, number):
        """Take one workflow from start to result. The seed and the number decide what it does."""
        chance = random.Random(f"{self._seed}:{number}")
        [type] = chance.choices(list(_TYPES), list(_TYPES.values()))
        steps = chance.choices(list(_STEPS), list(_STEPS.values()), k=chance.randint(1, 3))
        note, args, fate = Acknowledged(type, len(steps)), [steps], None
        if type == "Approval":
            note.expected, args = 1, [False]
        elif type == "Mailbox":
            note.expected, args = None, [[], chance.randrange(3)]
        elif type == "Booking":
            fate = chance.choice(["completed", "failed", "cancelled"])
            note.statuses = ("completed", "cancelled") if fate == "cancelled" else (fate,)
            note.expected, args = 1, [fate == "failed"]
        # Some name their build, so that both have work before the rollout and after it.
        chosen = chance.choice(["a", "b", None, None, None])
        run, tries = None, 0
        while run is None:
            note.marker = None if chosen else self.promoted
            run = await self._start(f"run-{number}-{tries}", note, *args, compatibility=chosen)
            tries += 1
        if type == "Mailbox":
            await asyncio.gather(*(self._send(run, note, name, chance.random()) for name in "xy"))
        elif fate == "cancelled":
            await asyncio.sleep(chance.random() * 0.3)
            try:
                await persist(run.cancel)
                note.cancelled = True
            except RunClosedError:
                pass
        await self._finish(run)

    async def _send(self, run, note, sender, seed):
        chance, sent = random.Random(seed), note.sent.setdefault(sender, [])
        for number in range(5):
            message = f"{sender}{number}"
            call, handler = (run.update, "echo") if chance.random() < 0.25 else (run.signal, "put")
            try:
                reply = await persist(lambda: call(handler, message, message_id=message))  # noqa: B023
            except (RunClosedError, RunBlockedError):
                return
            if handler == "echo" and reply != message:
                self.wrong_replies.append(f"{run.id}: {message} was answered with {reply!r}")
            sent.append(message)
            await asyncio.sleep(chance.random() * 0.03)
