"""Rollouts: choose the compatibility marker that each queue's new runs get, and retire old ones."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from driftway.client import Client
from driftway.client.client import connector_of
from driftway.model.admin import Change, Policy
from driftway.model.errors import DriftwayError, UsageError
from driftway.model.names import DEFAULT_QUEUE, check_marker, check_queue, listed
from driftway.model.operators import operator_of
from driftway.release.readiness import previous_build, why_unready
from driftway.release.waves import Wave, waves
from driftway.routing.connection import RedisServer
from driftway.routing.streams import delete_streams
from driftway.store.database import Database
from driftway.store.writes import rollouts, workers
from driftway.store.writes.workers import WorkerInfo

_ROLLBACKS_KEPT = 50

Queues = Iterable[str] | str | None
_DefaultQueues = Callable[[list[WorkerInfo], list[Policy]], list[str]]


class RefusedError(DriftwayError):
    """A rollout change was refused, because it would strand runs or there is nothing to change.

    Nothing was changed.

    ```python
    try:
        await rollouts.retire("build-a")
    except RefusedError as error:
        print(error)  # names the open runs that still need build-a
    ```
    """


def describe_policy(policy: Policy) -> str:
    """Describe a queue's policy in words, for messages and the rollout log."""
    rest = policy.current or "the environment's marker"
    if policy.ramp is None:
        return f"new runs get {rest}"
    return f"{policy.percent:g}% of new runs get {policy.ramp}, and the rest {rest}"


class Rollouts:
    """Changes which build gets new runs. A build is named by its compatibility marker.

    Each change is atomic across its queues, and is logged with its time and operator. A change that
    sends runs to a build whose workers cannot take them raises `RefusedError`, unless `force`
    is true.

    ```python
    rollouts = Rollouts(client)
    await rollouts.ramp("build-b", 10)
    await rollouts.promote("build-b")
    ```
    """

    def __init__(self, client: Client, *, operator: str | None = None) -> None:
        self._client = client
        self._operator = operator_of(operator)

    async def status(self) -> list[Wave]:
        """Return the state of each build on each queue."""
        return await waves(await self._database())

    async def policies(self) -> list[Policy]:
        """Return the policy of each queue that has a promotion or a ramp."""
        found = await rollouts.policies(await self._database())
        return [policy for policy in found if policy.current or policy.ramp]

    async def log(self, limit: int = 20) -> list[Change]:
        """Return the latest changes, newest first."""
        return await rollouts.log(await self._database(), limit)

    async def promote(
        self, marker: str, *, queues: Queues = None, force: bool = False
    ) -> list[Policy]:
        """Send all new runs to this build: by default, on every queue that its workers serve."""
        marker = check_marker(marker)

        def promoted(old: Policy) -> Policy:
            earlier = old.earlier if old.current == marker else [*old.earlier, old.current or ""]
            return Policy(old.queue, marker, earlier=earlier[-_ROLLBACKS_KEPT:])

        return await self._change("promote", promoted, queues, _queues_serving(marker), force)

    async def ramp(
        self,
        marker: str,
        percent: float,
        *,
        queues: Queues = None,
        force: bool = False,
        replace_ramp: bool = False,
    ) -> list[Policy]:
        """Send a percentage of new runs to this build.

        The choice depends on the workflow id, so an id that is chosen at 10% is also chosen at 20%.
        On a queue with no policy yet, the rest go to the one other build that is live there.
        A queue has one ramp at a time, so another build's is ended only with `replace_ramp`.
        """
        marker = check_marker(marker)
        if not 0 <= percent <= 100:
            raise UsageError(f"The share is {percent}. Give a percentage from 0 to 100.")

        def ramped(old: Policy) -> Policy:
            if old.current == marker:
                raise RefusedError(
                    f"{marker} already gets all new runs on the queue {old.queue}. "
                    "To give it fewer, roll back first."
                )
            if old.ramp not in (None, marker) and not replace_ramp:
                raise RefusedError(
                    f"On the queue {old.queue}, {describe_policy(old)}. Ramping {marker} would end "
                    "that ramp. Roll it back first, or replace it (--replace-ramp)."
                )
            return replace(old, ramp=marker if percent else None, percent=float(percent))

        return await self._change("ramp", ramped, queues, _queues_serving(marker), force)

    async def rollback(
        self, *, change: int | None = None, queues: Queues = None, force: bool = False
    ) -> list[Policy]:
        """End the ramp, or else undo the last promotion: by default, on the queues last changed.

        `change` is the id of the change to undo, from `log` or `Policy.change`. The rollback then
        applies to that change's queues, and is refused if one of them has changed again, even with
        `force`. So a repeated call cannot undo a second change.
        """
        return await self._change("rollback", _undone, queues, _queues_last_changed, force, change)

    async def preview_rollback(
        self, *, change: int | None = None, queues: Queues = None
    ) -> list[tuple[Policy, Policy]]:
        """Return each policy that `rollback` would change, with what it would become."""
        database, named = await self._database(), [check_queue(q) for q in listed(queues)]
        stored = await rollouts.policies(database)
        if change is not None:
            named = await _queues_of_last_change(database, change, named, stored)
        by_queue = {policy.queue: policy for policy in stored}
        old = [by_queue.get(q, Policy(q)) for q in named or _queues_last_changed([], stored)]
        return [(policy, _undone(policy)) for policy in old]

    async def clear(self, *, queues: Queues = None) -> list[Policy]:
        """Remove the policies, so that DW_V2_CURRENT_COMPATIBILITY alone decides again.

        By default this applies to every queue.
        """
        return await self._change(
            "clear", lambda old: Policy(old.queue), queues, _queues_with_policy, True
        )

    async def retire(self, marker: str) -> int:
        """Stop giving this compatibility marker to runs, and delete its Redis streams.

        Returns the number of streams deleted. Raises `RefusedError` while an open run has the
        compatibility marker, or a policy names it.
        """
        marker = check_marker(marker)
        async with (await self._database()).transaction() as transaction:
            await rollouts.lock_policies(transaction)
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
        return await delete_streams(RedisServer(self._client.settings), marker)

    async def _database(self) -> Database:
        return await connector_of(self._client).database()

    async def _change(
        self,
        action: str,
        edit: Callable[[Policy], Policy],
        queues: Queues,
        default_queues: _DefaultQueues,
        force: bool,
        undoing: int | None = None,
    ) -> list[Policy]:
        named = [check_queue(q) for q in listed(queues)]
        async with (await self._database()).transaction() as transaction:
            await rollouts.lock_policies(transaction)
            stored = await rollouts.policies(transaction)
            live = await workers.live(transaction)
            types = list({type for worker in live for type in worker.workflows})
            starting = await rollouts.starting_queues(transaction, types)
            ever_starting = await rollouts.workflow_queues(transaction)
            if undoing is not None:
                named = await _queues_of_last_change(transaction, undoing, named, stored)
            chosen = sorted(set(named or default_queues(live, stored)))
            for queue in chosen:
                old = next((policy for policy in stored if policy.queue == queue), Policy(queue))
                new = edit(old)
                target = new.ramp or (new.current if action != "ramp" else None)
                if old.current is None and action != "clear" and (newcomer := target or old.ramp):
                    # A run with no marker goes to any worker, including the new build's. So the
                    # build that has had the runs so far must be named in the policy.
                    new = edit(replace(old, current=previous_build(live, queue, newcomer)))
                if target is not None:
                    if not force and (action != "rollback" or target != old.current):
                        _refuse_if_unready(
                            new, target, live, starting.get(queue, set()), queue in ever_starting
                        )
                    await rollouts.unretire(transaction, target)
                await rollouts.set_policy(transaction, new)
                await rollouts.record(
                    transaction, self._operator, action, queue, target, describe_policy(new)
                )
            return [p for p in await rollouts.policies(transaction) if p.queue in chosen]


def _undone(old: Policy) -> Policy:
    if old.ramp is not None:
        return replace(old, ramp=None, percent=0.0)
    if not old.earlier:
        raise RefusedError(f"The queue {old.queue} has no promotion or ramp to roll back.")
    return Policy(old.queue, old.earlier[-1] or None, earlier=old.earlier[:-1])


def _refuse_if_unready(
    new: Policy, target: str, live: list[WorkerInfo], starting_here: set[str], had_workflows: bool
) -> None:
    if reason := why_unready(live, new.queue, target, starting_here, had_workflows):
        raise RefusedError(
            f"{reason}, so new runs would wait. Start the missing workers, or force the change."
        )
    if new.current is None and new.percent < 100 and starting_here:
        raise RefusedError(
            f"The queue {new.queue} has no promoted build, and no single other marker is live on "
            f"it, so {target} could also take the runs outside its share. Give the old build's "
            "workers a marker, and promote it first."
        )


async def _queues_of_last_change(
    transaction: Database, change: int, named: list[str], stored: list[Policy]
) -> list[str]:
    """Return the queues on which to undo `change`. Refuse if it is not the last on all of them."""
    entries = await rollouts.entries_of_change(transaction, change)
    if not entries:
        raise RefusedError(f"No policy was set by change {change}. See `dw rollout:log`.")
    last = {policy.queue: policy for policy in stored}
    for queue in named or entries:
        if queue not in entries:
            raise RefusedError(f"Change {change} did not apply to the queue {queue}.")
        if last[queue].change != entries[queue]:
            raise RefusedError(
                f"Change {change} is no longer the last on the queue {queue}: since change "
                f"{last[queue].change}, {describe_policy(last[queue])}. Check that you still want "
                "to roll back."
            )
    return named or list(entries)


def _queues_serving(marker: str) -> _DefaultQueues:
    def queues(live_workers: list[WorkerInfo], stored: list[Policy]) -> list[str]:
        served = [q for worker in live_workers for q in worker.queues if worker.serves(q, marker)]
        return served or [DEFAULT_QUEUE, *(q for worker in live_workers for q in worker.queues)]

    return queues


def _queues_last_changed(live_workers: list[WorkerInfo], stored: list[Policy]) -> list[str]:
    last = max((policy.changed_at for policy in stored if policy.changed_at), default=None)
    return [policy.queue for policy in stored if policy.changed_at == last] or [DEFAULT_QUEUE]


def _queues_with_policy(live_workers: list[WorkerInfo], stored: list[Policy]) -> list[str]:
    return [policy.queue for policy in stored if policy.current or policy.ramp]
