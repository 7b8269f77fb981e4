"""`current_activity()`: what a running activity can learn about itself, and report."""

import asyncio
import time
from collections.abc import Awaitable, Generator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self, cast

from driftway.model.errors import PayloadError, UsageError
from driftway.model.ids import new_id
from driftway.model.payloads.serializer import UNTYPED, Serializer, encode_inline
from driftway.model.stream_items import encode_item
from driftway.model.tokens import token_of

if TYPE_CHECKING:
    from driftway.client import Client, SyncClient

_NO_HEADERS: Mapping[str, str] = MappingProxyType({})

NO_DEPS: Any = object()
"""Stands for the resources of an app that has no lifespan, since a lifespan may yield None."""

DIRECT_DEPS: ContextVar[Any] = ContextVar("direct_deps", default=NO_DEPS)
"""The resources of activities that are called with no worker. `Lifespan.override` sets it."""


class Resources(Protocol):
    """What a worker shares between its activities."""

    deps: Any
    draining: asyncio.Event

    def client(self) -> "Client": ...
    def sync_client(self) -> "SyncClient": ...


class ItemSink(Protocol):
    """Where a worker's activities send their stream items."""

    def emit(self, attempt: "Attempt", item: bytes) -> Awaitable[None]: ...


class _NoWait:
    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


NO_WAIT: Awaitable[None] = _NoWait()
"""Finishes at once. Unlike a coroutine, it need not be awaited."""


class CompleteLater(BaseException):
    """Raised by `complete_later()` to leave the activity. `except Exception` does not catch it."""


class UnreadableProgressError(PayloadError):
    """Saved progress does not fit its annotation. The task waits for a build that can read it."""


class Attempt:
    """One attempt at an activity, as `current_activity()` returns it.

    ```python
    attempt = current_activity()
    print(attempt.name, attempt.workflow_id, attempt.attempt)
    ```
    """

    __slots__ = (
        "_items",
        "_resources",
        "_token_secret",
        "attempt",
        "cancelled",
        "headers",
        "heartbeat_at",
        "idempotency_key",
        "name",
        "saved_progress",
        "token_issued",
        "workflow_id",
    )

    def __init__(
        self,
        name: str,
        workflow_id: str | None,
        key: str,
        attempt: int,
        saved: bytes | None,
        headers: Mapping[str, str] | None = None,
        secret: bytes | None = None,
        resources: Resources | None = None,
        items: ItemSink | None = None,
    ) -> None:
        self.name = name
        self.workflow_id = workflow_id
        self.idempotency_key = key
        """The same for every attempt at this call, and for no other call."""
        self.attempt = attempt
        """Starts at 1 and rises after each failure. A worker's crash is not a failure."""
        self.cancelled = False
        """Whether the code should stop: it was cancelled, or ran out of time."""
        self.headers = _NO_HEADERS if headers is None else MappingProxyType(headers)
        """The headers that the run was started with."""
        self.saved_progress = saved
        """The encoded value that `heartbeat` last saved."""
        self.heartbeat_at = 0.0
        """The monotonic time of the latest heartbeat."""
        self._token_secret = secret
        self._resources = resources
        self._items = items
        self.token_issued = False
        """Whether the code has asked for its token, so that another system may complete it."""

    @classmethod
    def outside_a_workflow(cls, name: str) -> Self:
        return cls(name, None, new_id(), 1, None)

    @property
    def deps(self) -> Any:
        """What the app's `@lifespan` yielded. The lifespan's `get()` returns it with its type."""
        deps = DIRECT_DEPS.get() if self._resources is None else self._resources.deps
        if deps is not NO_DEPS:
            return deps
        if self._resources is None:
            raise UsageError(
                f"{self.name} has no deps, as it was called directly and not by a worker. Call it "
                "inside `with your_lifespan.override(deps):`, or test it in a WorkflowEnvironment."
            )
        raise UsageError(
            f"{self.name} has no deps, as the app has no @lifespan. Define or import one in the "
            "app's module, or pass it to Worker(...)."
        )

    @property
    def client(self) -> "Client":
        """A client with the worker's settings. In a plain `def` activity, this is `sync_client`.

        ```python
        await current_activity().client.start(Refund, order)
        ```
        """
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            # A thread cannot await, so a call on the async client would silently do nothing.
            return cast("Client", self.sync_client)
        return self._of_worker().client()

    @property
    def sync_client(self) -> "SyncClient":
        """A blocking client with the worker's settings, for a plain `def` activity."""
        return self._of_worker().sync_client()

    @property
    def draining(self) -> bool:
        """Whether the worker is shutting down, and will cancel this code when its drain ends."""
        return self._resources is not None and self._resources.draining.is_set()

    async def wait_for_drain(self) -> None:
        """Return when the worker starts to shut down. With no worker, this never returns.

        ```python
        stopping = asyncio.create_task(current_activity().wait_for_drain())
        await asyncio.wait([stopping, batch_is_full], return_when=asyncio.FIRST_COMPLETED)
        ```
        """
        await (asyncio.Event() if self._resources is None else self._resources.draining).wait()

    def _of_worker(self) -> Resources:
        if self._resources is None:
            raise UsageError(
                f"{self.name} has no client, as it was called directly and not by a worker. "
                "Test it in a WorkflowEnvironment."
            )
        return self._resources

    def heartbeat(self, progress: object = None) -> None:
        """Report that the activity is alive, and optionally save progress for the next attempt.

        It is cheap and does no I/O. If the activity must stop, it raises `asyncio.CancelledError`,
        which is how a plain `def` activity learns of a cancel or a timeout.

        ```python
        for index, row in enumerate(rows):
            load(row)
            current_activity().heartbeat(index + 1)
        ```
        """
        if progress is not None:
            self.saved_progress = encode_inline(progress, f"The progress of {self.name}")
        self.heartbeat_at = time.monotonic()
        if self.cancelled:
            raise asyncio.CancelledError

    def emit(self, value: object) -> Awaitable[None]:
        """Append a value to the run's stream, which clients read with `Run.stream`.

        Items are stored in the background, in order, and before the activity's outcome. If they
        come faster than that, a plain `def` activity waits here, and an async one at its next
        `await`. Awaiting this call is optional: do so in a loop that awaits nothing else, or in an
        asyncio task of your own. With no worker, the value is checked and then dropped.

        ```python
        async for token in model.stream(prompt):
            current_activity().emit(token)
        ```
        """
        return self.emit_encoded(encode_item(value))

    def emit_encoded(self, item: bytes) -> Awaitable[None]:
        return NO_WAIT if self._items is None else self._items.emit(self, item)

    def token(self) -> str:
        """Return the token with which another system can complete this call.

        The token is a secret, and is the same on every attempt.

        ```python
        await vendor.submit(order, callback=f"{HOOK}/{current_activity().token()}")
        ```
        """
        if self._token_secret is None:
            raise UsageError(
                f"{self.name} has no token, as no workflow called it. Test it in a "
                "WorkflowEnvironment."
            )
        self.token_issued = True
        return token_of(self._token_secret, self.idempotency_key)

    def complete_later(self) -> NoReturn:
        """End this function without a result, and free its slot on the worker.

        The activity stays open until someone completes or fails it with its token.

        ```python
        await reviews.open(document, token=current_activity().token())
        current_activity().complete_later()
        ```
        """
        self.token()
        raise CompleteLater

    def progress(self, annotation: Any = Any) -> Any:
        """Return what `heartbeat` last saved in this attempt or an earlier one, or None.

        The value is decoded as `annotation`. If it does not fit, this raises `PayloadError`. Catch
        that to start afresh. Otherwise the task waits for a build that can read its progress.

        ```python
        start = current_activity().progress(int) or 0
        ```
        """
        if self.saved_progress is None:
            return None
        codec = (
            UNTYPED if annotation is Any else Serializer(annotation, f"The progress of {self.name}")
        )
        try:
            return codec.decode(self.saved_progress)
        except PayloadError as error:
            raise UnreadableProgressError(*error.args) from None


ATTEMPT: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


def current_activity() -> Attempt:
    """Return the attempt that this code runs in. Raise `RuntimeError` outside an activity.

    ```python
    await payments.charge(order, key=current_activity().idempotency_key)
    ```
    """
    attempt = ATTEMPT.get()
    if attempt is None:
        raise RuntimeError("current_activity() can only be called while an activity runs.")
    return attempt
