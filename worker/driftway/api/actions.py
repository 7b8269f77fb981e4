"""Operators' actions as routes. Each body makes its own call, on one run or on all that match."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Final

from msgspec import UNSET, Meta, Raw, UnsetType

from driftway.api import schemas as s
from driftway.client import ActionResult, Client, Run, Selection, Tally
from driftway.client.attribute_filters import parse_attribute_filter
from driftway.model.failures import ApplicationError

Target = Run[Any] | Selection
Handler = Callable[..., Awaitable[object]]

_Step = Annotated[int | s.Name, Meta(description="The step's number, or the activity's name.")]


class ActionBody(s.Signed, frozen=True, kw_only=True):
    async def apply(self, target: Target) -> Any:
        raise NotImplementedError


class _WithReason(ActionBody, frozen=True, kw_only=True):
    reason: str = ""


class Pause(_WithReason, frozen=True, kw_only=True):
    """Hold a run. It takes no turn and starts no attempt, but still accepts messages."""

    async def apply(self, target: Target) -> Any:
        return await target.pause(self.reason)


class Resume(_WithReason, frozen=True, kw_only=True):
    """Let a paused run go on."""

    async def apply(self, target: Target) -> Any:
        return await target.resume(self.reason)


class Retry(_WithReason, frozen=True, kw_only=True):
    """Take a failed run on from the step that failed. No finished step is repeated."""

    step: _Step | None = None

    async def apply(self, target: Target) -> Any:
        return await target.retry(self.reason, step=self.step)


class Reset(_WithReason, frozen=True, kw_only=True):
    """Start a new run from an earlier turn, and deliver the later signals again."""

    turn: int

    async def apply(self, target: Target) -> Any:
        return await target.reset(self.turn, self.reason)


class Repair(ActionBody, frozen=True, kw_only=True):
    """Have the workers retry a blocked run, and its quarantined activities."""

    async def apply(self, target: Target) -> Any:
        if isinstance(target, Selection):
            return await target.repair()
        repaired = await target.repair()
        return ActionResult(
            "The workers will try the run again." if repaired else "It is not blocked."
        )


class RetryStep(_WithReason, frozen=True, kw_only=True):
    """Try a waiting or quarantined activity now, with other arguments if any are given."""

    step: _Step
    args: s.Args | None = None
    kwargs: s.Keywords | None = None

    async def apply(self, target: Target) -> Any:
        return await target.retry_step(**self.keywords("operator"))


class CompleteStep(_WithReason, frozen=True, kw_only=True):
    """Give the result of a waiting or quarantined activity, in place of running it."""

    step: _Step
    result: Raw | UnsetType = UNSET

    async def apply(self, target: Target) -> Any:
        return await target.complete_step(self.step, self.result or None, reason=self.reason)


class FailStep(_WithReason, frozen=True, kw_only=True):
    """Fail a waiting or quarantined activity, with no retry."""

    step: _Step
    message: str
    type: s.Name | None = None
    details: Any = None

    async def apply(self, target: Target) -> Any:
        error = ApplicationError(self.message, type=self.type, details=self.details)
        return await target.fail_step(self.step, error, reason=self.reason)


class _OnMessage(_WithReason, frozen=True, kw_only=True):
    message: Annotated[s.Name, Meta(description="A message id or a handler's name.")] | None = None


class SetAsideMessage(_OnMessage, frozen=True, kw_only=True):
    """Let a blocked or paused run go on without a message, by default the one that blocks it."""

    async def apply(self, target: Target) -> Any:
        return await target.set_aside_message(self.message, reason=self.reason)


class RestoreMessage(_OnMessage, frozen=True, kw_only=True):
    """Deliver a signal that an operator set aside."""

    async def apply(self, target: Target) -> Any:
        return await target.restore_message(self.message, reason=self.reason)


class DiscardMessage(_OnMessage, frozen=True, kw_only=True):
    """Drop a signal that was set aside, so that it is never delivered."""

    async def apply(self, target: Target) -> Any:
        return await target.discard_message(self.message, reason=self.reason)


class Cancel(_WithReason, frozen=True, kw_only=True):
    """Ask a run to stop. Its code may clean up first."""

    async def apply(self, target: Target) -> Any:
        return await target.cancel(self.reason)


class Terminate(_WithReason, frozen=True, kw_only=True):
    """Close a run immediately. None of its code runs, so nothing is undone."""

    async def apply(self, target: Target) -> Any:
        return await target.terminate(self.reason)


class Signal(ActionBody, frozen=True, kw_only=True):
    """Send a signal."""

    name: s.Name
    args: s.Args = ()

    async def apply(self, target: Target) -> Any:
        return await target.signal(self.name, *self.args)


ON_ONE_RUN: Final[dict[str, type[ActionBody]]] = {
    "pause": Pause,
    "resume": Resume,
    "retry": Retry,
    "reset": Reset,
    "repair": Repair,
    "retry-step": RetryStep,
    "complete-step": CompleteStep,
    "fail-step": FailStep,
    "set-aside-message": SetAsideMessage,
    "restore-message": RestoreMessage,
    "discard-message": DiscardMessage,
}
"""By the last segment of the path. The other actions on one run are in `handlers`."""
BY_FILTER: Final[dict[str, type[ActionBody]]] = ON_ONE_RUN | {
    "cancel": Cancel,
    "terminate": Terminate,
    "signal": Signal,
}


def on_one_run(name: str, body_type: type[ActionBody]) -> Handler:
    async def handler(client: Client, id: str, body: ActionBody, key: str | None) -> ActionResult:
        run = client.run(id).acting_as(body.logged_as, request_id=key)
        result: ActionResult = await body.apply(run)
        return result

    operation = name if "-" in name else f"{name}-run"
    return _declared(handler, operation, body_type, body_type.__doc__ or "")


def by_filter(name: str, body_type: type[ActionBody]) -> Handler:
    async def handler(
        client: Client, query: s.RunSelection, body: ActionBody, key: str | None
    ) -> Tally:
        attributes = parse_attribute_filter(query.attribute)
        chosen = await client.select(**query.keywords("attribute"), attributes=attributes)
        tally: Tally = await body.apply(chosen.acting_as(body.logged_as, request_id=key))
        return tally

    about = f"{body_type.__doc__} This applies to every run that matches the filters."
    return _declared(handler, f"batch-{name}", body_type, about)


def _declared(handler: Handler, operation: str, body_type: type[ActionBody], about: str) -> Handler:
    """Give a handler the name, the body and the docstring that `Route` and OpenAPI read."""
    handler.__name__, handler.__doc__ = operation.replace("-", "_"), about
    handler.__annotations__ = handler.__annotations__ | {"body": body_type}
    return handler
