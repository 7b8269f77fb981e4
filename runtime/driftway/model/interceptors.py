"""Code that runs around client calls and activities, and the headers that it can pass on."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from driftway.model.errors import UsageError
from driftway.model.limits import HEADER_BYTES
from driftway.model.log import log
from driftway.model.status import Status

T = TypeVar("T")

CallKind = Literal[
    "start",
    "signal_with_start",
    "signal",
    "update",
    "query",
    "cancel",
    "terminate",
    "complete_activity",
    "fail_activity",
    "heartbeat_activity",
]


class ClientCall(Struct, frozen=True):
    kind: CallKind
    name: str
    """Of the workflow or the handler. Empty for the other kinds."""
    workflow_id: str | None
    """None for a start that names no id, and for a call by token."""
    args: Sequence[object]
    headers: dict[str, str]
    """Add to them before proceeding. A run keeps those of the call that started it."""


class ActivityCall(Struct, frozen=True):
    name: str
    workflow_id: str | None
    attempt: int
    args: Sequence[object]
    keywords: Mapping[str, object]
    headers: Mapping[str, str]


class ClosedRun(Struct, frozen=True):
    type: str
    workflow_id: str
    run_id: str
    parent_id: str | None
    status: Status
    started_at: datetime
    """The time of its first turn."""
    closed_at: datetime
    headers: Mapping[str, str]


class Interceptor:
    """Override what you need. The first interceptor in a list is the outermost.

    class Tenant(Interceptor):
        async def client_call(self, call, proceed):
            call.headers["tenant"] = TENANT.get()
            return await proceed()
    """

    async def client_call(self, call: ClientCall, proceed: Callable[[], Awaitable[T]]) -> T:
        return await proceed()

    async def activity(self, call: ActivityCall, proceed: Callable[[], Awaitable[T]]) -> T:
        """Around one attempt. What it returns or raises is the attempt's outcome."""
        return await proceed()

    def run_closed(self, run: ClosedRun) -> None:
        """After this worker has committed a run's last turn. Never on a replay."""


class InterceptorChain:
    """Several interceptors as one."""

    def __init__(self, members: Sequence[Interceptor]) -> None:
        self.members = tuple(members)

    async def client_call(self, call: ClientCall, proceed: Callable[[], Awaitable[T]]) -> T:
        for member in reversed(self.members):
            proceed = partial(member.client_call, call, proceed)
        return await proceed()

    async def activity(self, call: ActivityCall, proceed: Callable[[], Awaitable[T]]) -> T:
        for member in reversed(self.members):
            proceed = partial(member.activity, call, proceed)
        return await proceed()

    def run_closed(self, run: ClosedRun) -> None:
        for member in self.members:
            try:
                member.run_closed(run)
            except Exception as error:  # The run has closed, whatever happens here.
                log().error("An interceptor failed", workflow_id=run.workflow_id, exc_info=error)


def check_headers(given: Any) -> dict[str, str] | None:
    try:
        headers = msgspec.convert(given, dict[str, str])
        size = len(msgspec.json.encode(headers))
    except (msgspec.ValidationError, UnicodeEncodeError, TypeError) as error:
        raise UsageError(f"The headers cannot be stored: {error}. Map text to text.") from None
    if size > HEADER_BYTES:
        raise UsageError(
            f"The headers are {size:,} bytes of JSON, and the limit is {HEADER_BYTES:,}. "
            "Pass large values as arguments."
        )
    return headers or None
