"""Build waves: choosing which marker each queue's new runs get, and retiring old markers."""

import getpass
import os
import socket
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from driftway.client import Client
from driftway.model.errors import DriftwayError, UsageError
from driftway.model.names import DEFAULT_QUEUE, check_marker, check_name, check_queue, listed
from driftway.release.waves import Wave, waves
from driftway.routing.connection import Redis
from driftway.routing.streams import delete_streams
from driftway.store.database import Database
from driftway.store.writes import rollouts, workers
from driftway.store.writes.rollouts import Change, Policy
from driftway.store.writes.workers import WorkerInfo

_ROLLBACKS_KEPT = 50

Queues = Iterable[str] | str | None
_DefaultQueues = Callable[[list[WorkerInfo], list[Policy]], list[str]]


class RefusedError(DriftwayError):
    """The change would strand runs, or there is nothing to change. Nothing was done."""


def operator_of(given: str | None) -> str:
    """Who to log a change under."""
    if name := (given or os.environ.get("DW_OPERATOR", "")).strip():
        return check_name(name, "operator")
    try:
        user = getpass.getuser()
    except (OSError, KeyError):  # A container's user may have no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


def describe_policy(policy: Policy) -> str:
    rest = policy.current or "the environment's marker"
    if policy.ramp is None:
        return f"new runs get {rest}"
    return f"{policy.percent:g}% of new runs get {policy.ramp}, and the rest {rest}"


class Rollouts:
    """Each change is atomic across its queues, and is logged with its time and operator.

    rollouts = Rollouts(client)
    await rollouts.ramp("build-b", 10)
    await rollouts.promote("build-b")
    """

    def __init__(self, client: Client, *, operator: str | None = None) -> None:
        self._client = client
        self._operator = operator_of(operator)

    async def status(self) -> list[Wave]:
        return await waves(await self._database())

    async def policies(self) -> list[Policy]:
        found = await rollouts.policies(await self._database())
        return [policy for policy in found if policy.current or policy.ramp]

    async def log(self, limit: int = 20) -> list[Change]:
        """The latest changes, the newest first."""
        return await rollouts.log(await self._database(), limit)

    async def promote(
        self, marker: str, *, queues: Queues = None, force: bool = False
    ) -> list[Policy]:
        """Give all new runs this marker: by default, on every queue where a worker serves it."""
        marker = check_marker(marker)

        def promoted(old: Policy) -> Policy:
            earlier = old.earlier if old.current == marker else [*old.earlier, old.current or ""]
            return Policy(old.queue, marker, earlier=earlier[-_ROLLBACKS_KEPT:])

        return await self._change("promote", promoted, queues, _serving(marker), force)

    async def ramp(
        self, marker: str, percent: float, *, queues: Queues = None, force: bool = False
    ) -> list[Policy]:
        """Give a share of new runs this marker. An id that is in at 10% is still in at 20%."""
        marker = check_marker(marker)
        if not 0 <= percent <= 100:
            raise UsageError(f"The share is {percent}. Give a percentage from 0 to 100.")

        def ramped(old: Policy) -> Policy:
            if old.current == marker:
                raise RefusedError(
                    f"{marker} already gets all new runs on the queue {old.queue}. "
                    "To give it fewer, roll back first."
                )
            return replace(old, ramp=marker if percent else None, percent=float(percent))

        return await self._change("ramp", ramped, queues, _serving(marker), force)

    async def rollback(self, *, queues: Queues = None, force: bool = False) -> list[Policy]:
        """End the ramp, or else undo the promotion: by default, on the queues last changed."""

        def undone(old: Policy) -> Policy:
            if old.ramp is not None:
                return replace(old, ramp=None, percent=0.0)
            if not old.earlier:
                raise RefusedError(f"The queue {old.queue} has no promotion or ramp to roll back.")
            return Policy(old.queue, old.earlier[-1] or None, earlier=old.earlier[:-1])

        return await self._change("rollback", undone, queues, _last_changed, force)

    async def clear(self, *, queues: Queues = None) -> list[Policy]:
        """Follow DW_V2_CURRENT_COMPATIBILITY alone again: by default, on every queue."""
        return await self._change("clear", lambda old: Policy(old.queue), queues, _every, True)

    async def retire(self, marker: str) -> int:
        """Give no run this marker again, and delete its streams. Gives the number of those.

        Raises `RefusedError` while an open run has the marker, or a policy names it.
        """
        marker = check_marker(marker)
        async with (await self._database()).transaction() as transaction:
            await rollouts.take_turn(transaction)
            count, ids = await rollouts.retire(transaction, marker)
            if count:
                raise RefusedError(
                    f"{marker} is needed by {count:,} open run{'s' * (count > 1)}, such as "
                    f"{', '.join(ids)}. Let them finish, or move them with `dw rollout:upgrade`."
                )
            for policy in await rollouts.policies(transaction):
                if marker in (policy.current, policy.ramp):
                    raise RefusedError(
                        f"On the queue {policy.queue}, {describe_policy(policy)}. "
                        f"Promote another marker before you retire {marker}."
                    )
            await rollouts.record(transaction, self._operator, "retire", None, marker, "")
        return await delete_streams(Redis(self._client.settings), marker)

    async def _database(self) -> Database:
        return await self._client.connection().database()

    async def _change(
        self,
        action: str,
        edit: Callable[[Policy], Policy],
        queues: Queues,
        default_queues: _DefaultQueues,
        force: bool,
    ) -> list[Policy]:
        named = [check_queue(q) for q in listed(queues)]
        changed = []
        async with (await self._database()).transaction() as transaction:
            await rollouts.take_turn(transaction)
            stored = await rollouts.policies(transaction)
            members = await workers.live(transaction)
            for queue in sorted(set(named or default_queues(members, stored))):
                old = next((policy for policy in stored if policy.queue == queue), Policy(queue))
                new = edit(old)
                target = new.ramp or (new.current if action != "ramp" else None)
                if target is not None:
                    gains = action != "rollback" or target != old.current
                    if gains and not force and not any(m.serves(queue, target) for m in members):
                        raise RefusedError(
                            f"No live worker serves {target} on the queue {queue}, so new runs "
                            "would wait. Start one, or force the change."
                        )
                    await rollouts.revive(transaction, target)
                await rollouts.set_policy(transaction, new)
                await rollouts.record(
                    transaction, self._operator, action, queue, target, describe_policy(new)
                )
                changed.append(new)
        return changed


def _serving(marker: str) -> _DefaultQueues:
    def queues(members: list[WorkerInfo], stored: list[Policy]) -> list[str]:
        served = [q for member in members for q in member.queues if member.serves(q, marker)]
        return served or [DEFAULT_QUEUE, *(q for member in members for q in member.queues)]

    return queues


def _last_changed(members: list[WorkerInfo], stored: list[Policy]) -> list[str]:
    last = max((policy.changed_at for policy in stored if policy.changed_at), default=None)
    return [policy.queue for policy in stored if policy.changed_at == last] or [DEFAULT_QUEUE]


def _every(members: list[WorkerInfo], stored: list[Policy]) -> list[str]:
    return [policy.queue for policy in stored if policy.current or policy.ramp]
