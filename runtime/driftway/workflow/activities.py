"""The `@activity` decorator, and the object that it returns."""

import asyncio
import copy
import functools
from collections.abc import Awaitable, Callable, Collection
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from msgspec.structs import asdict, replace

from driftway.model.errors import DefinitionError, UsageError
from driftway.model.names import (
    Duration,
    check_aliases,
    check_limit_key,
    check_name,
    check_priority,
    check_queue,
    check_timeout,
    check_volatile,
)
from driftway.model.payloads.signatures import Signature
from driftway.model.retry import DEFAULT_POLICY, Retry
from driftway.workflow.attempt import ATTEMPT, Attempt
from driftway.workflow.functions import Unfinished, call_in_thread, is_async, name_of
from driftway.workflow.methods import bound_to_deps, instance_in, takes_self
from driftway.workflow.runtime import Pending, refuse_in_finalizer, running
from driftway.workflow.stubs import refusal_for, refusing

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

Executor = Literal["process"] | None

_TIMEOUTS = ("timeout", "total_timeout", "heartbeat_timeout")


class Options(TypedDict, total=False):
    """The keyword options of `@activity` and `Activity.options`."""

    queue: str | None
    """The queue to run on. The default is the queue of the calling run."""
    retry: Retry
    """How often, and after what delays, a failed attempt is retried."""
    timeout: Duration | None
    """The time limit for one attempt."""
    total_timeout: Duration | None
    """The time limit from the call to the outcome, including queueing and retries."""
    heartbeat_timeout: Duration | None
    """The longest that an attempt may go without calling `heartbeat()`."""
    limit_key: str | None
    """Groups calls, as by tenant. The queue's `per_key` limit applies to each group."""
    priority: int | None
    """From -100 to 100. Higher goes first. The default is the priority of the calling run."""
    volatile: Collection[str]
    """Parameters and fields, such as a timestamp, that replay does not compare with history."""


class Activity(Generic[P, R]):
    """A function that is decorated with `@activity`.

    In workflow code, calling it schedules it at once and returns a future of its result. Anywhere
    else, it runs in this process, with no retries: a plain function that sync code calls runs in
    that thread and returns its result, and any other call returns a coroutine. To run it on a
    worker with no workflow, pass it to `client.start`.

    ```python
    slot = await reserve_slot(submission)
    quotes = await asyncio.gather(quote("ups"), quote("dhl"))
    ```
    """

    def __init__(
        self,
        fn: Callable[P, Any],
        name: str | None,
        options: Options,
        aliases: Collection[str] = (),
        stub: bool = False,
        executor: Executor = None,
    ) -> None:
        if executor not in (None, "process"):
            raise UsageError(f'executor is {executor!r}. Give "process", or leave it out.')
        if not callable(fn):
            raise DefinitionError("@activity goes on a function. To name one: @activity(name=...).")
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        """The undecorated function."""
        self.name = check_name(name_of(fn) if name is None else name, "activity name")
        self.aliases = check_aliases(aliases, self.name, "activity name")
        """Earlier names, which histories and waiting tasks may still use."""
        self.is_async = is_async(fn)
        self.executor = executor
        self.queue: str | None = None
        self.policy = DEFAULT_POLICY
        self.volatile = frozenset[str]()
        self.owner: type | None = None
        """For a method, the class that defines it."""
        self._method = fn
        self._on_deps: Callable[..., Any] | None = None
        self._known_instances: dict[int, object] = {}
        """By id, the instances that apps were loaded with. Every copy shares this."""
        self._instance: object = None
        self._has_retry = False
        # Shared with the copies that options() makes, so annotations are resolved once.
        self._signature = functools.cache(lambda: Signature(fn, self.name))
        self._configure(options)
        self._declared_policy = self.policy
        self.stub = stub
        """Whether it only declares an activity that another service runs."""
        if refusal := refusal_for(fn, self.name, stub, self.queue):
            self.fn = self._method = refusing(fn, refusal)

    def __set_name__(self, owner: type, name: str) -> None:
        if self.owner is None and takes_self(self.fn):
            method, self.owner = self.fn, owner
            if not self.stub:  # A stub never runs, so it needs no instance.
                self.fn = self._on_deps = bound_to_deps(method, owner, self.name)
            self._signature = functools.cache(lambda: Signature(method, self.name, method=True))
        elif self.needs_instance and self.owner and self.owner.__qualname__ == owner.__qualname__:
            # `@dataclass(slots=True)` has built the class a second time.
            self.owner = owner
            self.fn = self._on_deps = bound_to_deps(self._method, owner, self.name)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if not (self.needs_instance and self.owner in type(instance).__mro__):
            return self
        bound = copy.copy(self)
        bound.fn, bound._instance = MethodType(self._method, instance), instance
        return bound

    def note_loaded(self) -> None:
        """Record that an app has this activity, so that workflows may call it on its instance."""
        if self._instance is not None:
            self._known_instances[id(self._instance)] = self._instance

    def instance_error(self) -> DefinitionError | None:
        """Refuse a call on an instance that no app has, because another would silently run it."""
        if self._instance is None or id(self._instance) in self._known_instances:
            return None
        owner, method = type(self._instance).__name__, self._method.__name__
        return DefinitionError(
            f"The activity {self.name} was called on an instance of {owner} that the worker does "
            f"not serve. A call records only its arguments, so call {owner}.{method}(...), which "
            "runs on the worker's instance, and pass what differs as an argument."
        )

    @property
    def needs_instance(self) -> bool:
        """Whether this is a method as its class has it, which runs on an instance from `deps`."""
        return self.fn is self._on_deps

    def check_instance(self, deps: object) -> None:
        """Raise `DefinitionError` if this needs an instance, and `deps` does not have one."""
        if self.owner is not None and self.needs_instance:
            instance_in(deps, self.owner, self.name)

    def _configure(self, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            known = ", ".join(Options.__annotations__)
            raise UsageError(f"An activity has no option {min(unknown)!r}. It has: {known}.")
        if "queue" in options:
            self.queue = None if options["queue"] is None else check_queue(options["queue"])
        if "volatile" in options:
            self.volatile = check_volatile(options["volatile"])
        given: dict[str, Any] = dict(options)
        timeouts = {
            name: check_timeout(given.get(name, getattr(self.policy, name)), name)
            for name in _TIMEOUTS
        }
        if not isinstance(given.get("retry", Retry()), Retry):
            raise UsageError(f"retry is {given['retry']!r}. Use retry=Retry(max_attempts=...).")
        self._has_retry |= "retry" in options
        policy = options["retry"].policy() if "retry" in options else self.policy
        key = check_limit_key(options.get("limit_key", self.policy.limit_key))
        priority = check_priority(options.get("priority", self.policy.priority))
        policy = replace(policy, limit_key=key, priority=priority, **timeouts)
        self.policy = DEFAULT_POLICY if policy == DEFAULT_POLICY else policy

    @property
    def signature(self) -> Signature:
        return self._signature()

    def options(self, **options: Unpack[Options]) -> Self:
        """Return a copy of this activity with different options.

        ```python
        await reserve.options(queue="slots", timeout=10)(order)
        ```
        """
        other = copy.copy(self)
        other._configure(options)
        return other

    def changed_policy(self) -> dict[str, Any] | None:
        """Return the fields of the policy that `options()` has changed since the declaration."""
        if self.policy is self._declared_policy:
            return None
        declared = asdict(self._declared_policy)
        return {name: new for name, new in asdict(self.policy).items() if new != declared[name]}

    def as_undo_step(self) -> Self:
        """Return the form that a saga uses to undo: with no `retry` option, it retries for ever."""
        return self if self._has_retry else self.options(retry=Retry(max_attempts=None))

    if not TYPE_CHECKING:  # A type checker should go on reporting these calls of Celery's.

        @property
        def delay(self):
            raise AttributeError(
                f"An activity has no delay() or apply_async(). Use client.start({self.name}, ...)."
            )

        apply_async = delay

    def __call__(self, *args: P.args, **keywords: P.kwargs) -> Pending[R]:
        runtime = running()
        if runtime is None:
            refuse_in_finalizer(self.name)
            if not self.is_async and asyncio._get_running_loop() is None:
                return self._run_in_this_thread(args, keywords)  # type: ignore[no-any-return]
            return self._run_directly(args, keywords)  # type: ignore[return-value]
        return runtime.schedule(self, args, keywords)

    def _run_in_this_thread(self, args: Any, keywords: Any) -> Any:
        token = ATTEMPT.set(ATTEMPT.get() or Attempt.outside_a_workflow(self.name))
        try:
            result = call_in_thread(self.fn, args, keywords)
            return result.finish() if type(result) is Unfinished else result
        finally:
            ATTEMPT.reset(token)

    async def _run_directly(self, args: Any, keywords: Any) -> Any:
        token = ATTEMPT.set(ATTEMPT.get() or Attempt.outside_a_workflow(self.name))
        try:
            if self.is_async:
                return await self.fn(*args, **keywords)
            result = await asyncio.to_thread(call_in_thread, self.fn, args, keywords)
            return await result.finish() if type(result) is Unfinished else result
        finally:
            ATTEMPT.reset(token)

    def __repr__(self) -> str:
        return f"<activity {self.name}>"


class _Method(Protocol[P, R_co]):
    """A function whose first parameter is named `self`. Its callers do not pass that."""

    def __call__(_, self: Any, *args: P.args, **keywords: P.kwargs) -> R_co: ...


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: _Method[P, Awaitable[R]], /) -> Activity[P, R]: ...
    @overload
    def __call__(self, fn: _Method[P, R], /) -> Activity[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, Awaitable[R]], /) -> Activity[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Activity[P, R]: ...


@overload
def activity(fn: _Method[P, Awaitable[R]], /) -> Activity[P, R]: ...
@overload
def activity(fn: _Method[P, R], /) -> Activity[P, R]: ...
@overload
def activity(fn: Callable[P, Awaitable[R]], /) -> Activity[P, R]: ...
@overload
def activity(fn: Callable[P, R], /) -> Activity[P, R]: ...
@overload
def activity(
    *,
    name: str | None = None,
    aliases: Collection[str] = (),
    stub: bool = False,
    executor: Executor = None,
    **options: Unpack[Options],
) -> _Decorator: ...
def activity(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    aliases: Collection[str] = (),
    stub: bool = False,
    executor: Executor = None,
    **options: Unpack[Options],
) -> Any:
    """Declare a function or method, async or plain, as an activity: a step that may do any I/O.

    An activity runs at least once, so make it idempotent. A plain function runs in a thread. `name`
    defaults to the name of the function. After a rename, list the earlier names in `aliases`, so
    that histories replay and waiting tasks run. The options are `queue`, `retry`, `timeout`,
    `total_timeout`, `heartbeat_timeout`, `limit_key`, `priority` and `volatile`.

    With `stub=True`, the function only declares an activity that another service runs.

    With `executor="process"`, it runs in a child process that is killed at a timeout or a cancel.

    ```python
    @activity(retry=Retry(max_attempts=5), timeout=30)
    async def reserve_slot(submission: Submission) -> Slot:
        return await calendar.reserve(submission.title)
    ```
    """
    if fn is None:
        return lambda fn: Activity(fn, name, options, aliases, stub, executor)
    return Activity(fn, name, options, aliases, stub, executor)
