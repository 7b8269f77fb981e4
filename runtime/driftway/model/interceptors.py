"""Interceptors: user code that wraps client calls and activities, and passes headers along."""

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


class ClientCall(Struct):
    """A call of the client, as `Interceptor.client_call` receives it.

    ```python
    async def client_call(self, call: ClientCall, proceed):
        print(call.kind, call.name, call.workflow_id)
        return await proceed()
    ```
    """

    kind: CallKind
    name: str
    """The name of the workflow or the handler. Empty for calls that have neither."""
    workflow_id: str | None
    """None for a start with no id, and for a call that uses an activity's token."""
    args: Sequence[object]
    """Assign to this before calling `proceed` to send other arguments."""
    headers: dict[str, str]
    """Add headers before calling `proceed`. A run keeps the headers of the call that started it."""
    signal_args: Sequence[object] = ()
    """The signal's arguments in a `signal_with_start`. They can be replaced like `args`."""

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("args", "signal_args"):
            raise AttributeError(
                f"An interceptor cannot replace call.{name}. It can assign to call.args and "
                "call.signal_args, and add to call.headers."
            )
        if not isinstance(value, list | tuple):
            raise UsageError(
                f"call.{name} must be a list or a tuple of arguments, not {type(value).__name__}."
            )
        super().__setattr__(name, tuple(value))


class ActivityCall(Struct, frozen=True):
    """One attempt of an activity, as `Interceptor.activity` receives it.

    ```python
    async def activity(self, call: ActivityCall, proceed):
        TENANT.set(call.headers.get("tenant"))
        return await proceed()
    ```
    """

    name: str
    workflow_id: str | None
    attempt: int
    args: Sequence[object]
    keywords: Mapping[str, object]
    headers: Mapping[str, str]


class ClosedRun(Struct, frozen=True):
    """A run that has just closed, as `Interceptor.run_closed` receives it.

    ```python
    def run_closed(self, run: ClosedRun) -> None:
        print(run.workflow_id, run.status, run.closed_at - run.started_at)
    ```
    """

    type: str
    workflow_id: str
    run_id: str
    parent_id: str | None
    status: Status
    started_at: datetime
    """The time of the run's first turn."""
    closed_at: datetime
    headers: Mapping[str, str]


class Interceptor:
    """The base class of interceptors. Override the methods that you need.

    The first interceptor in a list is the outermost.

    ```python
    class Tenant(Interceptor):
        async def client_call(self, call, proceed):
            call.headers["tenant"] = TENANT.get()
            return await proceed()
    ```
    """

    async def client_call(self, call: ClientCall, proceed: Callable[[], Awaitable[T]]) -> T:
        """Wrap one call of the client. Await `proceed()` to make the call."""
        return await proceed()

    async def activity(self, call: ActivityCall, proceed: Callable[[], Awaitable[T]]) -> T:
        """Wrap one attempt of an activity. What this returns or raises is the attempt's outcome."""
        return await proceed()

    def run_closed(self, run: ClosedRun) -> None:
        """Called after this worker has committed a run's last turn, and never on replay."""


class InterceptorChain:
    """Calls a list of interceptors in order. Clients and workers get one from their settings."""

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
    """Return the headers, or None if there are none. Raise `UsageError` if they are invalid."""
    try:
        headers = msgspec.convert(given, dict[str, str])
        size = len(msgspec.json.encode(headers))
    except (msgspec.ValidationError, UnicodeEncodeError, TypeError) as error:
        raise UsageError(
            f"The headers cannot be stored: {error}. Use str keys and values."
        ) from None
    if size > HEADER_BYTES:
        raise UsageError(
            f"The headers are {size:,} bytes of JSON, and the limit is {HEADER_BYTES:,}. "
            "Pass large values as arguments."
        )
    return headers or None
