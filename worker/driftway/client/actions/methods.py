"""The actions that `Run` and `Selection` share."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar

from msgspec import Raw

from driftway.client.actions import messages, retry, runs, steps
from driftway.client.actions.performing import Action
from driftway.client.async_completion import failure_from
from driftway.model.errors import UsageError
from driftway.model.failures import storable
from driftway.model.names import check_name
from driftway.model.payloads.serializer import encode_untyped, encode_untyped_args

T = TypeVar("T", covariant=True)

_SMALL_ACTIONS_PER_TRANSACTION = 100


class Actions(Generic[T]):
    """Operators' actions. Each is atomic for a run, and is logged with who did it.

    On a `Run` they return an `ActionResult`, or raise `ActionRefusedError` if they do not apply.
    On a `Selection` they return a `Tally`.
    """

    __slots__ = ()

    async def _perform(self, action: Action) -> T:
        raise NotImplementedError

    async def pause(self, reason: str = "") -> T:
        """Hold the run: it takes no turn and starts no attempt, but still accepts messages.

        Running attempts finish, children go on, and timeouts still apply.

        ```python
        await run.pause("The payment provider is down")
        ```
        """
        return await self._perform(
            Action("pause", runs.pause, reason, _SMALL_ACTIONS_PER_TRANSACTION)
        )

    async def resume(self, reason: str = "") -> T:
        """Let a paused run go on. It reads its messages, and timers that are overdue fire."""
        return await self._perform(
            Action("resume", runs.resume, reason, _SMALL_ACTIONS_PER_TRANSACTION)
        )

    async def retry(self, reason: str = "", *, step: int | str | None = None) -> T:
        """Take a failed or timed-out run on from the step that failed, failed children included.

        Finished steps are not repeated, even if undo steps have since undone them. The result
        names those undo steps. `step` is the number or name of another failed step to go on from.

        ```python
        result = await run.retry("The provider is back")
        ```
        """
        apply = partial(retry.retry, None if step is None else step_name(step), storable(reason))
        return await self._perform(Action("retry", apply, reason, locks_family=True))

    async def reset(self, turn: int, reason: str = "") -> T:
        """Start a new run from this one's history, up to and including `turn`.

        Later signals and updates are delivered again. The old run, open or closed, is kept as the
        previous generation, and is terminated if it was open.

        ```python
        await run.reset(3, "Replay the payment with the fixed code")
        ```
        """
        apply = partial(runs.reset_to, turn, storable(reason))
        return await self._perform(Action("reset", apply, reason, locks_family=True))

    async def retry_step(
        self,
        step: int | str,
        *,
        args: Sequence[object] | None = None,
        kwargs: Mapping[str, object] | None = None,
        reason: str = "",
    ) -> T:
        """Try a waiting or quarantined activity now. `step` is its number or its name.

        `args` and `kwargs` replace those of its call, for this and any later attempt. History keeps
        the original call, and the run's log has the new values.

        ```python
        await run.retry_step("send_email", args=["ada@example.com"])
        ```
        """
        name = step_name(step)
        if isinstance(args, str | bytes | Mapping):
            raise UsageError("args must be a list, with one item for each argument.")
        positional = None if args is None else encode_untyped_args(args, name)
        named = None if kwargs is None else Raw(encode_untyped(dict(kwargs), "The keywords"))
        apply = partial(steps.retry, name, positional, named)
        return await self._perform(Action("retry_step", apply, reason))

    async def complete_step(self, step: int | str, result: object = None, *, reason: str = "") -> T:
        """Give the result of a waiting or quarantined activity, in place of running it.

        ```python
        await run.complete_step("charge", {"id": "ch_1"}, reason="Charged by hand")
        ```
        """
        data = Raw(encode_untyped(result, "The activity's result"))
        apply = partial(steps.complete, step_name(step), data)
        return await self._perform(Action("complete_step", apply, reason))

    async def fail_step(self, step: int | str, error: Exception | str, *, reason: str = "") -> T:
        """Fail a waiting or quarantined activity, with no retry. The code gets `ActivityError`."""
        apply = partial(steps.fail, step_name(step), failure_from(error))
        return await self._perform(Action("fail_step", apply, reason))

    async def set_aside_message(self, message: str | None = None, *, reason: str = "") -> T:
        """Let a blocked or paused run go on without a message, by default the one that blocks it.

        `message` is a message id or a handler's name. A signal is kept, to be restored or
        discarded. An update is refused to its caller.

        ```python
        await run.set_aside_message(reason="Its amount is zero")
        ```
        """
        apply = partial(messages.set_aside, _message_name(message))
        return await self._perform(Action("set_aside_message", apply, reason))

    async def restore_message(self, message: str | None = None, *, reason: str = "") -> T:
        """Put a signal that an operator set aside back, at the end of the run's inbox."""
        apply = partial(messages.restore, _message_name(message))
        return await self._perform(Action("restore_message", apply, reason))

    async def discard_message(self, message: str | None = None, *, reason: str = "") -> T:
        """Drop a signal that an operator or a worker set aside, so that it is never delivered."""
        apply = partial(messages.discard, _message_name(message))
        return await self._perform(Action("discard_message", apply, reason))


def repair_action() -> Action:
    return Action("repair", runs.repair, "", _SMALL_ACTIONS_PER_TRANSACTION)


def step_name(step: int | str) -> str:
    return check_name(str(step), "step")


def _message_name(message: str | None) -> str | None:
    return None if message is None else check_name(message, "message id or name")
