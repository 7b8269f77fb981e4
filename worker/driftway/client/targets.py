"""What a start or a schedule runs: a workflow, an activity as a plain task, or a name."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.model.errors import UsageError
from driftway.model.events import TaskCall
from driftway.model.names import DEFAULT_QUEUE, check_priority, check_queue
from driftway.model.payloads.serializer import (
    UNTYPED,
    Serializer,
    encode_untyped,
    encode_untyped_args,
)
from driftway.model.payloads.signatures import Signature
from driftway.workflow.activities import Activity
from driftway.workflow.declare import workflow_of

_BY_NAME = TaskCall(by_name=True)


class Target(Struct, frozen=True, gc=False):
    type: str
    signature: Signature | None
    """None if the caller gave only a name."""
    declared_queue: str | None
    activity: Activity[..., Any] | None = None
    stub: bool = False
    """Another service runs it, so the client's own compatibility marker means nothing to it."""

    @property
    def result(self) -> Serializer:
        return UNTYPED if self.signature is None else self.signature.result

    def queue(self, given: str | None) -> str | None:
        """Return the run's queue, or None if Postgres must look up the one that is declared."""
        if given is not None:
            return check_queue(given)
        return None if self.signature is None else self.declared_queue or DEFAULT_QUEUE

    def priority(self, given: object, task: TaskCall | None) -> tuple[int, TaskCall | None]:
        """Return the run's priority, and its call, in which `given` overrides the activity's."""
        if (priority := check_priority(given)) is None:
            return (self.activity and self.activity.policy.priority) or 0, task
        if task is not None:
            task = replace(task, policy=(task.policy or {}) | {"priority": priority})
        return priority, task

    def encode(
        self, args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> tuple[Raw, TaskCall | None]:
        """Return the positional arguments, and the rest of the call if it may be a plain task."""
        if kwargs is not None and not (
            isinstance(kwargs, Mapping) and all(isinstance(name, str) for name in kwargs)
        ):
            raise UsageError("kwargs must be a dict whose keys are the names of parameters.")
        if self.signature is None:
            positional = encode_untyped_args(args, self.type)
            if not kwargs:
                return positional, _BY_NAME
            keywords = encode_untyped(dict(kwargs), f"The keywords of {self.type}")
            return positional, TaskCall(Raw(keywords))
        if self.activity is not None:
            positional, named = self.signature.encode_call(args, kwargs or {})
            return positional, TaskCall(named, self.activity.changed_policy())
        if kwargs:
            raise UsageError(
                f"Only an activity takes kwargs. Pass the arguments of {self.type} by position."
            )
        return self.signature.encode(args), None


def target_of(given: object) -> Target:
    if isinstance(given, Activity):
        return Target(given.name, given.signature, given.queue, given, given.stub)
    if callable(given) and not isinstance(given, type):
        name = getattr(given, "__qualname__", repr(given))
        raise UsageError(f"{name} is not a workflow or an activity. Mark it with @activity.")
    return Target(*workflow_of(given), stub=getattr(given, "workflow_stub", False))
