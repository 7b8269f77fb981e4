"""`SyncClient`: blocking wrappers that run the async client's methods on a background thread."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Container, Coroutine, Generator, Iterator, Sequence
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypeVar,
    TypeVarTuple,
    Unpack,
    overload,
)

from driftway.client.actions.performing import ActionResult
from driftway.client.admin import Admin
from driftway.client.client import Client, RunOptions, StartOptions, connector_of
from driftway.client.connector import Connector
from driftway.client.errors import AlreadyStartedError
from driftway.client.filters import Filters
from driftway.client.loop_thread import CallerThread, LoopThread, leave_to_parent, loop_thread
from driftway.client.run import QUERY_SECONDS, Run, stream_pages
from driftway.client.run_streams import decoder_of
from driftway.client.schedules import Schedule, ScheduleOptions, Schedules
from driftway.client.selection import Selection
from driftway.client.snapshot import RunSnapshot
from driftway.client.updates import UpdateHandle
from driftway.model.config.plugins import CodecSetting, InterceptorsSetting, PasswordSetting
from driftway.model.config.settings import Settings, read_variable
from driftway.model.names import Duration
from driftway.model.stream_items import StreamItem
from driftway.store.drivers import ExternalConnection, blocking_driver
from driftway.workflow.activities import Activity
from driftway.workflow.blobs import Blob
from driftway.workflow.declare import Handles
from driftway.workflow.runtime import Pending

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_CLOSE_SECONDS = 3
_OPEN: set[Connector] = set()


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **keywords: P.kwargs) -> T:
        return loop_thread().call(method(self._inner, *args, **keywords))

    return call


def _call_with_connection(
    method: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **options: Any
) -> T:
    """Call a method that takes `connection=`, whose statements must run on this thread."""
    if (connection := options.get("connection")) is None:
        return loop_thread().call(method(*args, **options))
    caller = CallerThread()
    options["connection"] = blocking_driver(connection, caller.run)
    return loop_thread().call(method(*args, **options), caller)


@contextlib.contextmanager
def _sync_handle_in_error(client: "SyncClient") -> Iterator[None]:
    """Replace the `Run` in an `AlreadyStartedError` with a `SyncRun`."""
    try:
        yield
    except AlreadyStartedError as error:
        error.run = SyncRun(error.run, client)
        raise


class SyncUpdateHandle(Generic[R]):
    """An `UpdateHandle` whose `result` blocks."""

    def __init__(self, inner: UpdateHandle[R], client: "SyncClient") -> None:
        self.id, self.workflow_id = inner.id, inner.workflow_id
        self._inner = inner
        self._client = client

    def result(self, timeout: Duration | None = None) -> R:
        return loop_thread().wait(self._inner.result(timeout))


class SyncRun(Generic[R]):
    """A `Run` whose methods block."""

    def __init__(self, inner: Run[R], client: "SyncClient") -> None:
        self.id = inner.id
        self._inner = inner
        self._client = client  # Keep the client alive: it closes when it is garbage collected.

    def __repr__(self) -> str:
        return f"<SyncRun {self.id}>"

    def result(self, timeout: Duration | None = None) -> R:
        return loop_thread().wait(self._inner.result(timeout))

    @overload
    def signal(
        self,
        handler: Callable[[Any, *Ts], object],
        /,
        *args: *Ts,
        message_id: str | None = None,
        connection: "ExternalConnection | None" = None,
    ) -> None: ...
    @overload
    def signal(
        self,
        handler: str,
        /,
        *args: object,
        message_id: str | None = None,
        connection: "ExternalConnection | None" = None,
    ) -> None: ...
    def signal(self, *args: Any, **options: Any) -> None:  # type: ignore[misc]
        _call_with_connection(self._inner.signal, *args, **options)

    @overload
    def update(
        self,
        handler: Callable[[Any, *Ts], Awaitable[T]],
        /,
        *args: *Ts,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    def update(
        self,
        handler: Callable[[Any, *Ts], T],
        /,
        *args: *Ts,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    def update(
        self,
        handler: str,
        /,
        *args: object,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> Any: ...
    def update(self, *args: Any, **options: Any) -> Any:  # type: ignore[misc]
        return loop_thread().wait(self._inner.update(*args, **options))

    @overload
    def start_update(
        self,
        handler: Callable[[Any, *Ts], Awaitable[T]],
        /,
        *args: *Ts,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> SyncUpdateHandle[T]: ...
    @overload
    def start_update(
        self,
        handler: Callable[[Any, *Ts], T],
        /,
        *args: *Ts,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> SyncUpdateHandle[T]: ...
    @overload
    def start_update(
        self,
        handler: str,
        /,
        *args: object,
        message_id: str | None = None,
        timeout: Duration | None = None,
    ) -> SyncUpdateHandle[Any]: ...
    def start_update(self, *args: Any, **options: Any) -> SyncUpdateHandle[Any]:  # type: ignore[misc]
        started = loop_thread().call(self._inner.start_update(*args, **options))
        return SyncUpdateHandle(started, self._client)

    @overload
    def get_update(self, message_id: str) -> SyncUpdateHandle[Any]: ...
    @overload
    def get_update(
        self, message_id: str, handler: Callable[..., Awaitable[T]]
    ) -> SyncUpdateHandle[T]: ...
    @overload
    def get_update(self, message_id: str, handler: Callable[..., T]) -> SyncUpdateHandle[T]: ...
    def get_update(self, message_id: str, handler: Any = None) -> SyncUpdateHandle[Any]:
        return SyncUpdateHandle(self._inner.get_update(message_id, handler), self._client)

    @overload
    def query(
        self, handler: Callable[[Any, *Ts], T], /, *args: *Ts, timeout: Duration = QUERY_SECONDS
    ) -> T: ...
    @overload
    def query(self, handler: str, /, *args: object, timeout: Duration = QUERY_SECONDS) -> Any: ...
    def query(self, *args: Any, **options: Any) -> Any:  # type: ignore[misc]
        return loop_thread().call(self._inner.query(*args, **options))

    @overload
    def stream(
        self, annotation: type[T], /, *, after: int | str | None = None, follow: bool = True
    ) -> Generator[StreamItem[T]]: ...
    @overload
    def stream(
        self, annotation: object = Any, /, *, after: int | str | None = None, follow: bool = True
    ) -> Generator[StreamItem[Any]]: ...
    def stream(
        self, annotation: object = Any, /, *, after: int | str | None = None, follow: bool = True
    ) -> Generator[StreamItem[Any]]:
        # If the caller stops early, the event loop closes `pages` once it is garbage collected.
        pages = stream_pages(self._inner, decoder_of(annotation), after, follow)

        async def next_page() -> Iterator[StreamItem[Any]] | None:
            return await anext(pages, None)

        while (page := loop_thread().wait(next_page())) is not None:
            yield from page

    def acting_as(self, operator: str | None, *, request_id: str | None = None) -> "SyncRun[R]":
        return SyncRun(self._inner.acting_as(operator, request_id=request_id), self._client)

    def reset(self, turn: int, reason: str = "") -> ActionResult:
        with _sync_handle_in_error(self._client):
            return loop_thread().call(self._inner.reset(turn, reason))

    def retry(self, reason: str = "", *, step: int | str | None = None) -> ActionResult:
        with _sync_handle_in_error(self._client):
            return loop_thread().call(self._inner.retry(reason, step=step))

    cancel = _blocking(Run.cancel)
    terminate = _blocking(Run.terminate)
    repair = _blocking(Run.repair)
    preview_retry = _blocking(Run.preview_retry)
    pause = _blocking(Run[Any].pause)
    resume = _blocking(Run[Any].resume)
    retry_step = _blocking(Run[Any].retry_step)
    complete_step = _blocking(Run[Any].complete_step)
    fail_step = _blocking(Run[Any].fail_step)
    set_aside_message = _blocking(Run[Any].set_aside_message)
    restore_message = _blocking(Run[Any].restore_message)
    discard_message = _blocking(Run[Any].discard_message)
    describe = _blocking(Run.describe)
    stack = _blocking(Run.stack)
    history = _blocking(Run.history)
    blob_json = _blocking(Run.blob_json)
    export = _blocking(Run.export)


class SyncSelection:
    """A `Selection` whose methods block."""

    def __init__(self, inner: Selection, client: "SyncClient") -> None:
        self.runs, self.count = inner.runs, inner.count
        self._inner = inner
        self._client = client

    def only(self, cursors: Container[str]) -> "SyncSelection":
        return SyncSelection(self._inner.only(cursors), self._client)

    def acting_as(self, operator: str | None, *, request_id: str | None = None) -> "SyncSelection":
        return SyncSelection(self._inner.acting_as(operator, request_id=request_id), self._client)

    cancel = _blocking(Selection.cancel)
    terminate = _blocking(Selection.terminate)
    reset = _blocking(Selection.reset)
    retry = _blocking(Selection.retry)
    pause = _blocking(Selection.pause)
    resume = _blocking(Selection.resume)
    retry_step = _blocking(Selection.retry_step)
    complete_step = _blocking(Selection.complete_step)
    fail_step = _blocking(Selection.fail_step)
    set_aside_message = _blocking(Selection.set_aside_message)
    restore_message = _blocking(Selection.restore_message)
    discard_message = _blocking(Selection.discard_message)
    signal = _blocking(Selection.signal)
    repair = _blocking(Selection.repair)


class SyncSchedules:
    """`Schedules` whose methods block."""

    def __init__(self, inner: Schedules, client: "SyncClient") -> None:
        self._inner = inner
        self._client = client

    @overload
    def create(
        self,
        name: str,
        workflow: Callable[[], Handles[*Ts, Any]],
        /,
        *args: *Ts,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule: ...
    @overload
    def create(
        self,
        name: str,
        activity: Callable[[*Ts], "Pending[Any]"],
        /,
        *args: *Ts,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule: ...
    @overload
    def create(
        self, name: str, workflow: str, /, *args: object, **options: Unpack[ScheduleOptions]
    ) -> Schedule: ...
    def create(self, *args: Any, **options: Any) -> Schedule:  # type: ignore[misc]
        return loop_thread().call(self._inner.create(*args, **options))

    def trigger(self, name: str, *, message_id: str | None = None) -> SyncRun[Any]:
        run = loop_thread().call(self._inner.trigger(name, message_id=message_id))
        return SyncRun(run, self._client)

    describe = _blocking(Schedules.describe)
    pause = _blocking(Schedules.pause)
    resume = _blocking(Schedules.resume)
    delete = _blocking(Schedules.delete)
    list = _blocking(Schedules.list)


class SyncRunSnapshot:
    """A `RunSnapshot` whose methods block."""

    def __init__(self, inner: RunSnapshot, client: "SyncClient") -> None:
        self._inner = inner
        self.handle = SyncRun(inner.handle, client)
        self.summary, self.turns = inner.summary, inner.turns
        self.last_generation, self.parent_run_id = inner.last_generation, inner.parent_run_id

    def run_id_of(self, generation: int) -> str:
        return self._inner.run_id_of(generation)

    describe = _blocking(RunSnapshot.describe)
    history_page = _blocking(RunSnapshot.history_page)
    contract = _blocking(RunSnapshot.contract)
    child_counts = _blocking(RunSnapshot.child_counts)
    children = _blocking(RunSnapshot.children)


class SyncAdmin:
    """An `Admin` whose methods block."""

    def __init__(self, inner: Admin, client: "SyncClient") -> None:
        self._inner = inner
        self._client = client

    def snapshot(self, id: str, run_id: str | None = None) -> SyncRunSnapshot:
        return SyncRunSnapshot(loop_thread().call(self._inner.snapshot(id, run_id)), self._client)

    migrate = _blocking(Admin.migrate)
    check_schema = _blocking(Admin.check_schema)
    prune = _blocking(Admin.prune)
    retention = _blocking(Admin.retention)
    set_retention = _blocking(Admin.set_retention)
    plaintext_policy = _blocking(Admin.plaintext_policy)
    set_plaintext_policy = _blocking(Admin.set_plaintext_policy)
    workers = _blocking(Admin.workers)
    queues = _blocking(Admin.queues)
    definitions = _blocking(Admin.definitions)
    traffic = _blocking(Admin.traffic)
    open_run_counts = _blocking(Admin.open_run_counts)
    closed_since_rollout = _blocking(Admin.closed_since_rollout)
    find = _blocking(Admin.find)
    search = _blocking(Admin.search)


class SyncClient:
    """A `Client` whose methods block. Threads can share one, and it survives `fork`.

    ```python
    client = SyncClient()
    run = client.start(ApprovePublication, submission, id="pub-7")
    print(run.result())
    ```
    """

    def __init__(
        self,
        *,
        database_url: str | None = None,
        redis_url: str | None = None,
        database_password_callback: PasswordSetting = None,
        blob_url: str | None = None,
        namespace: str | None = None,
        compatibility: str | None = None,
        payload_codec: CodecSetting = None,
        interceptors: InterceptorsSetting = None,
    ) -> None:
        self._inner = Client(
            database_url=database_url,
            redis_url=redis_url,
            database_password_callback=database_password_callback,
            blob_url=blob_url,
            namespace=namespace,
            compatibility=compatibility,
            payload_codec=payload_codec,
            interceptors=interceptors,
        )
        if interceptors or read_variable("DW_INTERCEPTORS"):
            LoopThread.copy_callers_context()
        connector = connector_of(self._inner)
        _OPEN.add(connector)
        weakref.finalize(self, _close_abandoned, connector)

    @property
    def settings(self) -> Settings:
        return self._inner.settings

    def __enter__(self) -> Self:
        _ = self.settings
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @overload
    def start(
        self,
        workflow: Callable[[], Handles[*Ts, T]],
        /,
        *args: *Ts,
        **options: Unpack[StartOptions],
    ) -> SyncRun[T]: ...
    @overload
    def start(
        self,
        activity: Callable[[*Ts], "Pending[T]"],
        /,
        *args: *Ts,
        **options: Unpack[StartOptions],
    ) -> SyncRun[T]: ...
    @overload
    def start(
        self, workflow: str, /, *args: object, **options: Unpack[StartOptions]
    ) -> SyncRun[Any]: ...
    def start(self, *args: Any, **options: Any) -> SyncRun[Any]:  # type: ignore[misc]
        with _sync_handle_in_error(self):
            return SyncRun(_call_with_connection(self._inner.start, *args, **options), self)

    def signal_with_start(
        self,
        workflow: Callable[[], Handles[*Ts, T]] | str,
        /,
        *args: *Ts,
        signal: Callable[..., object] | str,
        signal_args: Sequence[object] = (),
        message_id: str | None = None,
        **options: Unpack[RunOptions],
    ) -> SyncRun[T]:
        started: Run[T] = _call_with_connection(
            self._inner.signal_with_start,
            workflow,
            *args,
            signal=signal,
            signal_args=signal_args,
            message_id=message_id,
            **options,
        )
        return SyncRun(started, self)

    @overload
    def run(self, id: str) -> SyncRun[Any]: ...
    @overload
    def run(self, id: str, workflow: Callable[[], Handles[*Ts, T]]) -> SyncRun[T]: ...
    @overload
    def run(self, id: str, workflow: Activity[..., T]) -> SyncRun[T]: ...
    def run(self, id: str, workflow: Any = None) -> SyncRun[Any]:
        return SyncRun(self._inner.run(id, workflow), self)

    @property
    def schedules(self) -> SyncSchedules:
        return SyncSchedules(self._inner.schedules, self)

    @property
    def admin(self) -> SyncAdmin:
        return SyncAdmin(self._inner.admin, self)

    complete_activity = _blocking(Client.complete_activity)
    fail_activity = _blocking(Client.fail_activity)
    heartbeat_activity = _blocking(Client.heartbeat_activity)
    set_limits = _blocking(Client.set_limits)
    limits = _blocking(Client.limits)

    def put_blob(self, value: T) -> Blob[T]:
        return loop_thread().call(self._inner.put_blob(value))

    def get_blob(self, blob: Blob[T]) -> T:
        return loop_thread().call(self._inner.get_blob(blob))

    def select(self, **filters: Unpack[Filters]) -> SyncSelection:
        return SyncSelection(loop_thread().call(self._inner.select(**filters)), self)

    list = _blocking(Client.list)
    close = _blocking(Client.close)


def _close_abandoned(connector: Connector) -> None:
    """Close a client at garbage collection or exit, so that its last notifications reach Redis."""
    _OPEN.discard(connector)
    if (connection := connector.detach()) is not None:
        closing = loop_thread().submit(connection.close())
        if threading.current_thread() is not loop_thread().thread:
            with contextlib.suppress(TimeoutError):
                closing.result(_CLOSE_SECONDS)


def _after_fork() -> None:
    for connector in _OPEN:
        leave_to_parent(connector.detach())


os.register_at_fork(after_in_child=_after_fork)
