"""Declares a workflow: the base class, the handler decorators, and the resulting interface."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import (
    Any,
    ClassVar,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypeGuard,
    TypeVar,
    TypeVarTuple,
    overload,
)

from msgspec import Struct

from driftway.model.errors import DefinitionError, UsageError
from driftway.model.names import check_aliases, check_name, check_queue
from driftway.model.payloads.signatures import Signature

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
S = TypeVar("S", contravariant=True)
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Ts = TypeVarTuple("Ts")

HandlerKind = Literal["signal", "query", "update"]


class Workflow:
    """The base class of workflows. The `handle` method is the body, and receives the arguments.

    `__init__` must take no arguments. `name` defaults to the name of the class, and `queue` is the
    default queue. A subclass with no `handle` is a base whose handlers others can inherit.
    With `stub=True`, the class only declares a workflow that another service runs.

    ```python
    class Greet(Workflow, name="greet", queue="mail"):
        async def handle(self, name: str) -> str:
            return await send_greeting(name)
    ```
    """

    workflow_name: ClassVar[str]
    workflow_queue: ClassVar[str | None] = None
    workflow_stub: ClassVar[bool] = False

    def __init_subclass__(
        cls,
        *,
        name: str | None = None,
        queue: str | None = None,
        stub: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init_subclass__(**keywords)
        cls.workflow_name = check_name(cls.__name__ if name is None else name, "workflow name")
        cls.workflow_stub = stub  # Not inherited: a subclass may be the implementation.
        if queue is not None:
            cls.workflow_queue = check_queue(queue)


class Handles(Protocol[*Ts, R_co]):
    """A workflow for type checkers. Its type parameters are the arguments, then the result."""

    def handle(self, *args: *Ts) -> Awaitable[R_co]: ...


class _Tag(Struct):
    kind: HandlerKind
    name: str
    aliases: tuple[str, ...]
    validator: Callable[..., Any] | None = None


def _tag_of(fn: object) -> _Tag | None:
    return getattr(fn, "__driftway_handler__", None) if inspect.isfunction(fn) else None


def _tagger(kind: HandlerKind, fn: Any, name: str | None, aliases: Collection[str]) -> Any:
    def tag(fn: Any) -> Any:
        if not inspect.isfunction(fn):
            raise DefinitionError(f"@{kind} goes on a method. To name one: @{kind}(name=...).")
        own = check_name(fn.__name__ if name is None else name, f"{kind} name")
        mark = _Tag(kind, own, check_aliases(aliases, own, f"{kind} name"))
        vars(fn)["__driftway_handler__"] = mark

        def validator(check: F) -> F:
            mark.validator = check
            return check

        if kind == "update":
            vars(fn)["validator"] = validator
        return fn

    return tag if fn is None else tag(fn)


@overload
def signal(fn: F, /) -> F: ...
@overload
def signal(*, name: str | None = None, aliases: Collection[str] = ()) -> Callable[[F], F]: ...
def signal(fn: Any = None, /, *, name: str | None = None, aliases: Collection[str] = ()) -> Any:
    """Declare a method, plain or async, as the handler of a signal: a message with no reply.

    `name` defaults to the name of the method. After a rename, list the earlier names in `aliases`,
    so that histories replay and old senders still work. `query` and `update` take both too.

    ```python
    @signal
    def decide(self, decision: Decision) -> None:
        self.decision = decision
    ```
    """
    return _tagger("signal", fn, name, aliases)


@overload
def query(fn: F, /) -> F: ...
@overload
def query(*, name: str | None = None, aliases: Collection[str] = ()) -> Callable[[F], F]: ...
def query(fn: Any = None, /, *, name: str | None = None, aliases: Collection[str] = ()) -> Any:
    """Declare a plain method as a query, which reads the run's state and adds nothing to history.

    ```python
    @query
    def status(self) -> str:
        return "decided" if self.decision else "waiting"
    ```
    """
    return _tagger("query", fn, name, aliases)


class Update(Protocol[S, P, R_co]):
    """A method that is decorated with `@update`."""

    @overload
    def __get__(self, instance: None, owner: Any, /) -> Callable[Concatenate[S, P], R_co]: ...
    @overload
    def __get__(self, instance: S, owner: Any, /) -> Callable[P, R_co]: ...

    def validator(self, check: F, /) -> F:
        """Mark a plain method with the same arguments. If it raises, the update is refused."""


class _UpdateDecorator(Protocol):
    def __call__(self, fn: Callable[Concatenate[S, P], R], /) -> Update[S, P, R]: ...


@overload
def update(fn: Callable[Concatenate[S, P], R], /) -> Update[S, P, R]: ...
@overload
def update(*, name: str | None = None, aliases: Collection[str] = ()) -> _UpdateDecorator: ...
def update(fn: Any = None, /, *, name: str | None = None, aliases: Collection[str] = ()) -> Any:
    """Declare a method, plain or async, as the handler of an update: a message with a reply.

    An optional validator runs first. If it raises, the update is refused and is not recorded.

    ```python
    @update
    def add(self, item: Item) -> int:
        self.items.append(item)
        return len(self.items)


    @add.validator
    def check_add(self, item: Item) -> None:
        if item.count < 1:
            raise ValueError("Add at least one")
    ```
    """
    return _tagger("update", fn, name, aliases)


class Handler(Struct, frozen=True):
    kind: HandlerKind
    name: str
    fn: Callable[..., Any]
    signature: Signature
    validator: Callable[..., Any] | None


class Interface(Struct, frozen=True):
    """A workflow's body and handlers, with their signatures."""

    body: Callable[..., Any]
    signature: Signature
    handlers: Mapping[tuple[HandlerKind, str], Handler]
    """Each handler is listed under its name, and again under each of its aliases."""

    def missing(self, kind: HandlerKind, name: str) -> str:
        """Return the error message for an unknown handler, listing the known ones."""
        known = ", ".join(sorted(other for k, other in self.handlers if k == kind)) or "none"
        return f"{self.signature.name} has no {kind} named {name!r}. It has: {known}."


def is_workflow(obj: object) -> TypeGuard[type[Workflow]]:
    return isinstance(obj, type) and issubclass(obj, Workflow) and hasattr(obj, "handle")


def _handlers(cls: type[Workflow]) -> dict[tuple[HandlerKind, str], Handler]:
    # Keyed by attribute, so that an override of a handler is a handler even if not decorated.
    tags = {
        attribute: tag
        for base in reversed(cls.__mro__)
        for attribute, member in vars(base).items()
        if (tag := _tag_of(member))
    }
    handlers: dict[tuple[HandlerKind, str], Handler] = {}
    for attribute, tag in tags.items():
        fn, label = getattr(cls, attribute), f"{cls.__name__}.{attribute}"
        validator = tag.validator and getattr(cls, tag.validator.__name__, tag.validator)
        if inspect.iscoroutinefunction(fn if tag.kind == "query" else validator):
            raise DefinitionError(
                f"{label}: a query or a validator only reads, so it cannot be async. Use `def`."
            )
        handler = Handler(tag.kind, tag.name, fn, Signature(fn, label, method=True), validator)
        for name in (tag.name, *tag.aliases):
            if handlers.setdefault((tag.kind, name), handler) is not handler:
                raise DefinitionError(f"{label}: two {tag.kind} handlers are named {name!r}.")
    return handlers


def interface_of(cls: Any) -> Interface:
    """Return a workflow's interface. It is built on first use, when annotations can be resolved."""
    known: Interface | None = getattr(cls, "__dict__", {}).get("_driftway_interface")
    if known is not None:
        return known
    if not is_workflow(cls):
        raise UsageError(f"{cls!r} is not a workflow. Subclass Workflow and define `handle`.")
    body = inspect.getattr_static(cls, "handle")
    if not inspect.iscoroutinefunction(body):
        raise DefinitionError(f"{cls.__name__}.handle must be an `async def` method.")
    try:
        inspect.signature(cls).bind()
    except TypeError:
        raise DefinitionError(
            f"{cls.__name__}.__init__ must take no arguments. A run's arguments go to `handle`."
        ) from None
    interface = Interface(body, Signature(body, cls.workflow_name, method=True), _handlers(cls))
    setattr(cls, "_driftway_interface", interface)  # noqa: B010
    return interface


def handler_of(target: object, kind: HandlerKind) -> tuple[str, Signature | None]:
    """Return the name of a handler given as a string or a method, and its signature if known."""
    if isinstance(target, str):
        return check_name(target, f"{kind} name"), None
    tag = _tag_of(target)
    if tag is None or tag.kind != kind or not inspect.isfunction(target):
        name = getattr(target, "__qualname__", repr(target))
        raise UsageError(f"{name} is not marked @{kind}. Mark it, or pass the {kind}'s name.")
    if "__driftway_signature__" not in vars(target):
        vars(target)["__driftway_signature__"] = Signature(target, target.__qualname__, method=True)
    return tag.name, vars(target)["__driftway_signature__"]


def workflow_of(target: object) -> tuple[str, Signature | None, str | None]:
    """Return a workflow's name, and its signature and queue if it was given as a class."""
    if isinstance(target, str):
        return check_name(target, "workflow name"), None, None
    signature = interface_of(target).signature
    return signature.name, signature, getattr(target, "workflow_queue", None)
