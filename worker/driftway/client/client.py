"""`Client`: start runs, find them, and get handles on them."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import (
    Any,
    Literal,
    Self,
    TypedDict,
    TypeVar,
    TypeVarTuple,
    Unpack,
    overload,
)

from msgspec.structs import replace

from driftway.client import async_completion, blobs, repeated_starts
from driftway.client.admin import Admin
from driftway.client.choices import check_policy
from driftway.client.connector import Connector
from driftway.client.errors import RunClosedError, RunNotFoundError, already_started
from driftway.client.filters import Filters, cursor_of, filter_of
from driftway.client.messages import (
    class_accepts,
    encode_signal,
    message_id_of,
    send_message,
)
from driftway.client.queue_limits import LimitOptions, set_limits
from driftway.client.run import Run
from driftway.client.schedules import Schedules
from driftway.client.selection import Selection, select
from driftway.client.targets import target_of
from driftway.client.views import RunSummary, check_limit, summary_of
from driftway.model.admin import QueueLimits
from driftway.model.attributes import Given, check_attributes
from driftway.model.config.plugins import CodecSetting, InterceptorsSetting, PasswordSetting
from driftway.model.config.settings import Settings, load_settings
from driftway.model.errors import UsageError
from driftway.model.events import SignalReceived, Start
from driftway.model.ids import new_id
from driftway.model.interceptors import CallKind, ClientCall, check_headers
from driftway.model.names import (
    NO_MARKER,
    Duration,
    check_duration,
    check_limit_key,
    check_marker,
    check_name,
    check_timeout,
)
from driftway.model.payloads.serializer import UNTYPED
from driftway.model.status import OPEN, Reuse, Status
from driftway.store.drivers import ExternalConnection
from driftway.store.reads import lists
from driftway.store.writes import queue_limits
from driftway.store.writes.runs import (
    IdTaken,
    NewRun,
    StartExtras,
    handler_label,
)
from driftway.workflow.activities import Activity
from driftway.workflow.blobs import Blob
from driftway.workflow.declare import Handles
from driftway.workflow.runtime import Pending

R = TypeVar("R")
Ts = TypeVarTuple("Ts")


IfOpen = Literal["refuse", "join"]


class RunOptions(TypedDict, total=False):
    """The keywords that `Client.start` and `Client.signal_with_start` share."""

    id: str | None
    """The workflow id. By default, a new UUID."""
    queue: str | None
    """The default is the queue that the class declares, or else `default`."""
    compatibility: str | None
    """The compatibility marker. The default is from the queue's rollout, else from this client,
    else from the worker that runs the first turn.
    """
    timeout: Duration | None
    """The run is closed as `timed_out` after this long, counted across continue-as-new."""
    priority: int | None
    """From -100 to 100, and 0 by default. Higher goes first. Activities and children inherit it."""
    limit_key: str | None
    """Groups runs, as by tenant. Each group gets a fair share, and may have limits."""
    delay: Duration | None
    """Start this long from now. The id is reserved immediately, and messages wait in the inbox."""
    at: datetime | None
    """Start at this time, or now if it has passed."""
    attributes: Mapping[str, Given | None] | None
    """Search attributes, by which `list` and `select` find the run."""
    headers: Mapping[str, str] | None
    """Text that reaches the run's activities, its children and its continuations."""
    connection: "ExternalConnection | None"
    """Your own connection or session, in a transaction. The run exists only if that commits."""
    check_args: bool
    """Raise `PayloadError` if the type has known builds, and none accepts the arguments."""


class StartOptions(RunOptions, total=False):
    """The keywords of `Client.start`."""

    reuse: Reuse
    """Whether to start a run if the id's last run has closed and is not yet pruned: `never` (the
    default), `if_failed` (if that run has no result) or `always`.
    """
    if_open: IfOpen
    """What to do if an open run has the id: `refuse` (the default) raises, `join` returns it."""
    kwargs: Mapping[str, object] | None
    """Keyword arguments, for an activity that is started as a plain task."""
    message_id: str | None
    """Identifies this call. A repeat with the same `id` returns the run that the first started,
    whatever `reuse` and `if_open` say.
    """


_OPTIONS = frozenset(StartOptions.__annotations__)


def _start_extras(chain: str, options: StartOptions) -> StartExtras | None:
    delay, at, attributes = options.get("delay"), options.get("at"), options.get("attributes")
    if delay is None and at is None and attributes is None:
        return None
    if at is not None and delay is not None:
        raise UsageError("A run begins either after a delay or at a time. Give one.")
    if at is not None and (not isinstance(at, datetime) or at.utcoffset() is None):
        raise UsageError(f"The time to begin is {at!r}. Give a datetime that has a tzinfo.")
    if at is not None:
        check_duration(max(at - datetime.now(at.tzinfo), timedelta()), "delay", allow_zero=True)
    return StartExtras(
        chain,
        None if delay is None else check_duration(delay, "delay", allow_zero=True),
        None if at is None else at.timestamp(),
        None if attributes is None else check_attributes(attributes) or None,
    )


def _already_started_message(new: NewRun, status: Status, type: str) -> str:
    if status not in OPEN:
        cure = '"always"' if status == "completed" else '"if_failed" or "always"'
        return (
            f"The id {new.workflow_id!r} has already run ({type}, {status}), so nothing was "
            f"started. Use another id or, to run it again, set reuse to {cure}."
        )
    if type != new.type:
        return (
            f"An open run of {type}, not of {new.type}, already has the id {new.workflow_id!r}. "
            "Use another id."
        )
    return (
        f"An open run already has the id {new.workflow_id!r}, so nothing was started. "
        'Use another id or, to get that run, set if_open to "join".'
    )


class Client:
    """Starts runs and returns handles on them. It connects to Postgres and Redis on first use.

    Each keyword overrides its environment variable. Share one client per event loop: concurrent
    calls are batched into shared commits.

    ```python
    async with Client() as client:
        run = await client.start(ApprovePublication, submission, id="pub-7")
        print(await run.result())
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
        load = partial(
            load_settings,
            database_url=database_url,
            redis_url=redis_url,
            database_password_callback=database_password_callback,
            blob_url=blob_url,
            namespace=namespace,
            compatibility=compatibility,
            payload_codec=payload_codec,
            interceptors=interceptors,
        )
        has_url = database_url is not None or redis_url is not None
        self._connector = Connector(load, load_now=has_url)

    @property
    def settings(self) -> Settings:
        """The settings. They are read at first use, so a module can create a client on import."""
        return self._connector.settings

    async def __aenter__(self) -> Self:
        _ = self.settings
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def put_blob(self, value: R) -> Blob[R]:
        """Store a value, and return a reference to pass to runs. If none gets it, it lasts a day.

        ```python
        await client.start(Transcode, await client.put_blob(video))
        ```
        """
        return await blobs.put(self._connector, value)

    async def get_blob(self, blob: Blob[R]) -> R:
        """Load the value of a blob, such as one that a run has returned.

        ```python
        report = await client.get_blob(await run.result())
        ```
        """
        return await blobs.get(self._connector, blob)

    async def close(self) -> None:
        """Send any pending writes and close the connections. A later call reconnects."""
        await self._connector.close()

    @property
    def schedules(self) -> Schedules:
        """The calls that create and operate schedules."""
        return Schedules(self._connector)

    @property
    def admin(self) -> Admin:
        """The operator's calls: workers, queues, statistics, migration and retention."""
        return Admin(self._connector)

    @overload
    async def start(
        self,
        workflow: Callable[[], Handles[*Ts, R]],
        /,
        *args: *Ts,
        **options: Unpack[StartOptions],
    ) -> Run[R]: ...
    @overload
    async def start(
        self,
        activity: Callable[[*Ts], "Pending[R]"],
        /,
        *args: *Ts,
        **options: Unpack[StartOptions],
    ) -> Run[R]: ...
    @overload
    async def start(
        self, workflow: str, /, *args: object, **options: Unpack[StartOptions]
    ) -> Run[Any]: ...
    async def start(self, workflow: Any, /, *args: Any, **options: Any) -> Run[Any]:  # type: ignore[misc]
        """Start a workflow, or an activity as a plain task, or either by its name.

        The run is durable once this returns.

        An id runs once, until its run is pruned. A second start raises `AlreadyStartedError`, which
        has a handle on the first run, unless `reuse` or `if_open` says otherwise.

        ```python
        run = await client.start(Checkout, order, id=f"order-{order.id}", timeout=3600)
        sent = await client.start(send_receipt, order.id, delay=60)
        ```
        """
        return await self._intercepted(
            "start",
            workflow,
            args,
            (),
            options,
            lambda args, _: self._start(workflow, args, options),
        )

    def _intercepted(
        self,
        kind: CallKind,
        workflow: object,
        args: Sequence[Any],
        signal_args: Sequence[Any],
        options: Any,
        work: Callable[[Sequence[Any], Sequence[Any]], Awaitable[Run[R]]],
    ) -> Awaitable[Run[R]]:
        """Call `work` through the interceptors, which may add headers and replace arguments."""
        if (interceptors := self.settings.interceptors) is None:
            return work(args, signal_args)
        headers = options["headers"] = check_headers(options.get("headers") or {}) or {}
        call = ClientCall(
            kind, target_of(workflow).type, options.get("id"), args, headers, signal_args
        )
        return interceptors.client_call(call, lambda: work(call.args, call.signal_args))

    async def signal_with_start(
        self,
        workflow: Callable[[], Handles[*Ts, R]] | str,
        /,
        *args: *Ts,
        signal: Callable[..., object] | str,
        signal_args: Sequence[object] = (),
        message_id: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Run[R]:
        """Signal the open run that has the id, or start a run that receives the signal first.

        If a run with this id has already received `message_id`, this only returns that run.

        ```python
        await client.signal_with_start(Cart, id="cart-7", signal=Cart.add, signal_args=[item])
        ```
        """
        if options.get("id") is None:
            raise UsageError("signal_with_start needs the id of the run to look for: id=...")
        if "reuse" in options or "if_open" in options:
            raise UsageError(
                "signal_with_start takes neither reuse nor if_open: it signals the open run, or "
                "else starts one. To make a repeated call harmless, give message_id."
            )
        work = partial(self._signal_or_start, workflow, signal, message_id_of(message_id), options)
        return await self._intercepted(
            "signal_with_start", workflow, args, signal_args, options, work
        )

    async def _signal_or_start(
        self,
        workflow: object,
        signal: object,
        message_id: str,
        options: Any,
        args: Sequence[Any],
        signal_args: Sequence[Any],
    ) -> Run[Any]:
        name, data = encode_signal(signal, signal_args)
        by_name = isinstance(signal, str) and not class_accepts(workflow, name, data)
        message = SignalReceived(message_id, name, data, checked=True)
        new, codec = await self._prepare(workflow, args, options, message)
        transaction = options.get("connection")
        while True:
            try:
                accepted = await send_message(
                    self._connector,
                    new.workflow_id,
                    None,
                    message,
                    transaction=transaction,
                    may_start=True,
                    by_name=by_name,
                )
                return Run(self._connector, new.workflow_id, codec, accepted.run)
            except (RunNotFoundError, RunClosedError):
                pass
            known_builds = self._connector.connection().known_builds
            if by_name and not await known_builds.check(new.type, message):
                unchecked = replace(message, checked=False)
                new, _ = await self._prepare(workflow, args, options, unchecked)
            if isinstance(started := await self._try_start(new, codec, transaction), Run):
                return started

    async def _prepare(
        self, workflow: object, args: Sequence[Any], options: Any, *carried: SignalReceived
    ) -> tuple[NewRun, Any]:
        """Validate a start. Return the row to insert and the codec for the run's result."""
        if not _OPTIONS.issuperset(options):
            known = ", ".join(StartOptions.__annotations__)
            raise UsageError(
                f"start() has no option {min(options.keys() - _OPTIONS)!r}. It has: {known}. "
                "Pass a workflow's own arguments by position, and an activity's also in kwargs=."
            )
        target = target_of(workflow)
        data, task = target.encode(args, options.get("kwargs"))
        priority, task = target.priority(options.get("priority"), task)
        chain, id, marker = new_id(), options.get("id"), options.get("compatibility")
        if (headers := options.get("headers")) is not None:
            headers = check_headers(headers)
        reuse: Reuse = (
            check_policy(options["reuse"], "reuse", Reuse) if "reuse" in options else "never"
        )
        extras = _start_extras(chain, options)
        attributes = None if extras is None else extras.attributes
        own_marker = NO_MARKER if target.stub else self.settings.compatibility or NO_MARKER
        start = Start(data, carried, headers, attributes, task)
        new = NewRun(
            chain,
            chain if id is None else check_name(id, "workflow id"),
            target.type,
            target.queue(options.get("queue")),
            own_marker if marker is None else check_marker(marker),
            await self._connector.connection().write(start),
            check_timeout(options.get("timeout")),
            carried[0].id if carried else None,
            marker is not None,
            "always" if id is None or carried else reuse,  # A new UUID needs no look-up.
            handler_label(carried[0]) if carried else None,
            extras,
            priority,
            check_limit_key(options.get("limit_key")),
        )
        if options.get("check_args"):
            connection = self._connector.connection()
            if not connection.listening:  # Otherwise the schema has been checked.
                await connection.database()
            await connection.known_builds.check_start(target.type, start)
        return new, target.result

    async def _start(self, workflow: object, args: Sequence[Any], options: Any) -> Run[Any]:
        new, codec = await self._prepare(workflow, args, options)
        if (message_id := options.get("message_id")) is not None:
            new = repeated_starts.with_receipt(new, message_id)
        join = (
            "if_open" in options and check_policy(options["if_open"], "if_open", IfOpen) == "join"
        )
        result = None
        while result is None:
            result = await self._try_start(new, codec, options.get("connection"))
            if new.message_id is not None and not isinstance(result, Run):
                first = await repeated_starts.first_run(await self._connector.database(), new)
                result = (
                    result if first is None else Run(self._connector, new.workflow_id, codec, first)
                )
        if isinstance(result, Run):
            return result
        status, type = result.status, result.type
        # Another workflow's result must not be decoded as this one's.
        holder: Run[Any] = Run(
            self._connector, new.workflow_id, codec if type == new.type else UNTYPED, result.run
        )
        if join and status in OPEN and type == new.type:
            return holder
        raise already_started(_already_started_message(new, status, type), holder, status)

    async def _try_start(
        self, new: NewRun, codec: Any, transaction: "ExternalConnection | None"
    ) -> Run[Any] | IdTaken | None:
        """Return the new run, or what holds its id, or None if the start lost a race."""
        connection = self._connector.connection()
        if not connection.listening:
            await connection.listen()
        checkpoint = connection, connection.results.checkpoint
        if transaction is None:
            result = await connection.start(new)
        else:
            result = await connection.external_transactions.start(transaction, new, connection.id)
        if result is None or isinstance(result, IdTaken):
            return result
        return Run(self._connector, new.workflow_id, codec, new.id, checkpoint)

    @overload
    def run(self, id: str) -> Run[Any]: ...
    @overload
    def run(self, id: str, workflow: Callable[[], Handles[*Ts, R]]) -> Run[R]: ...
    @overload
    def run(self, id: str, workflow: Activity[..., R]) -> Run[R]: ...
    def run(self, id: str, workflow: Any = None) -> Run[Any]:
        """Return a handle on a workflow id, with no I/O.

        Pass the workflow's class, or a plain task's activity, to get a typed result.

        ```python
        receipt = await client.run("order-7", Checkout).result()
        ```
        """
        codec = UNTYPED if workflow is None else target_of(workflow).result
        return Run(self._connector, check_name(id, "workflow id"), codec)

    async def complete_activity(
        self, token: str, result: object = None, *, message_id: str | None = None
    ) -> None:
        """Complete an activity by its token. Raises `ActivityClosedError` if it has already ended.

        A second call with the same `message_id` is acknowledged, and changes nothing.

        ```python
        await client.complete_activity(token, decision, message_id=webhook.id)
        ```
        """
        connection, id = self._connector.connection(), message_id_of(message_id)
        work = partial(async_completion.complete, connection, token, message_id=id)
        await self._intercepted_by_token("complete_activity", result, work)

    async def fail_activity(
        self, token: str, error: Exception | str, *, message_id: str | None = None
    ) -> None:
        """Fail an activity by its token, with no retry. Otherwise it is like `complete_activity`.

        ```python
        await client.fail_activity(token, "The reviewer declined")
        ```
        """
        connection, id = self._connector.connection(), message_id_of(message_id)
        work = partial(async_completion.fail, connection, token, message_id=id)
        await self._intercepted_by_token("fail_activity", error, work)

    async def heartbeat_activity(self, token: str, progress: object = None) -> None:
        """Report that an activity's external work is still in progress.

        Raises `ActivityClosedError` if the activity has ended, so that the work should stop.

        ```python
        await client.heartbeat_activity(token, {"pages": 12})
        ```
        """
        work = partial(async_completion.heartbeat, self._connector.connection(), token)
        await self._intercepted_by_token("heartbeat_activity", progress, work)

    def _intercepted_by_token(
        self, kind: CallKind, value: object, work: Callable[[Any], Awaitable[None]]
    ) -> Awaitable[None]:
        if (interceptors := self.settings.interceptors) is None:
            return work(value)
        call = ClientCall(kind, "", None, (value,), {})
        return interceptors.client_call(call, lambda: work(*call.args))

    async def set_limits(self, queue: str, **limits: Unpack[LimitOptions]) -> QueueLimits:
        """Limit a queue, or one of its keys, across the fleet. Limits not given stay unchanged.

        ```python
        await client.set_limits("mail", concurrency=20, rate=100, period=60, per_key=2)
        await client.set_limits("mail", key="acme", weight=3, open_runs=50)
        ```
        """
        return await set_limits(self._connector.connection(), queue, limits)

    async def limits(self) -> Sequence[QueueLimits]:
        """List the limits of each queue that has had one set, or an activity with a `limit_key`."""
        return await queue_limits.limits(await self._connector.connection().database())

    async def select(self, **filters: Unpack[Filters]) -> Selection:
        """Select the runs that match, to count them and then act on them all.

        These are open runs, unless `status` is `failed` or `timed_out`.

        ```python
        blocked = await client.select(status="blocked", type="Order")
        await blocked.repair()
        ```
        """
        return await select(self._connector, filter_of(**filters))

    async def list(
        self, *, limit: int = 100, before: str | None = None, **filters: Unpack[Filters]
    ) -> list[RunSummary]:
        """List runs, the newest first. For the next page, pass the last run's `cursor` as `before`.

        ```python
        await client.list(status="running", attributes={"tenant": "acme", "amount>=": 100})
        ```
        """
        limit = check_limit(limit, "runs")
        by = filter_of(**filters)
        rows = await lists.page(
            await self._connector.connection().database(), by, cursor_of(before), limit
        )
        return [summary_of(row) for row in rows]


def connector_of(client: Client) -> Connector:
    """Return the connector behind a client.

    This is not public API. Driftway's own packages (`release`, `testing`) use it to run their
    queries on the connections of the client that the user gave them.
    """
    return client._connector
