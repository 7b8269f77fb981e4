"""`@lifespan`: resources, such as a connection pool, that a worker's activities share."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar, cast, overload

from driftway.model.errors import DefinitionError
from driftway.workflow.attempt import DIRECT_DEPS, current_activity

T = TypeVar("T")


class Lifespan(Generic[T]):
    """An async generator that is decorated with `@lifespan`.

    ```python
    pool = resources.get()  # In an activity.
    ```
    """

    def __init__(self, fn: Callable[[], Any]) -> None:
        name = getattr(fn, "__name__", repr(fn))
        if not inspect.isasyncgenfunction(inspect.unwrap(fn)):
            raise DefinitionError(
                f"@lifespan goes on an async generator, and {name} is not one. Write an "
                "`async def` that opens the resources, yields them once, and then closes them."
            )
        try:
            inspect.signature(fn).bind()
        except TypeError:
            raise DefinitionError(
                f"The lifespan {name} is called with no arguments. Remove its parameters."
            ) from None
        functools.update_wrapper(cast("Any", self), fn, updated=())
        self.name = name
        self._fn = fn

    def open(self) -> AbstractAsyncContextManager[T]:
        """Return a context manager that runs the generator, and gives what it yields."""
        made = self._fn()
        if inspect.isasyncgen(made):
            generator = made  # Otherwise the function has `@asynccontextmanager` already.
            made = contextlib.asynccontextmanager(lambda: generator)()
        return cast("AbstractAsyncContextManager[T]", made)

    def get(self) -> T:
        """Return `current_activity().deps`, with the type that the generator yields.

        ```python
        await resources.get().pool.execute("DELETE FROM carts WHERE id = $1", cart)
        ```
        """
        return cast("T", current_activity().deps)

    @contextlib.contextmanager
    def override(self, deps: T) -> Iterator[None]:
        """Give `deps` to the activities that the block calls directly, with no worker.

        ```python
        with resources.override(Resources(pool=FakePool())):
            await empty_cart("cart-7")
        ```
        """
        token = DIRECT_DEPS.set(deps)
        try:
            yield
        finally:
            DIRECT_DEPS.reset(token)

    def __repr__(self) -> str:
        return f"<lifespan {self.name}>"


@overload
def lifespan(fn: Callable[[], AsyncIterator[T]], /) -> Lifespan[T]: ...
@overload
def lifespan(fn: Callable[[], AbstractAsyncContextManager[T]], /) -> Lifespan[T]: ...
def lifespan(fn: Callable[[], Any], /) -> Lifespan[Any]:
    """Declare the async generator that opens and closes the resources of an app's activities.

    Each worker runs it up to its `yield` before it takes work, and runs the rest after it has
    drained. Activities read what it yields as `current_activity().deps`, or with its `get()`.

    ```python
    @lifespan
    async def resources() -> AsyncIterator[asyncpg.Pool]:
        async with asyncpg.create_pool(os.environ["SHOP_DATABASE_URL"]) as pool:
            yield pool
    ```
    """
    return Lifespan(fn)
