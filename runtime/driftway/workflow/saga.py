"""Sagas: compensating for finished steps when a later step fails."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import ParamSpec, Self

from driftway.model.failures import failure_of
from driftway.workflow.logs import logger
from driftway.workflow.runtime import SCOPES, UNDOING, current

P = ParamSpec("P")


class Saga:
    """A block that runs its undo steps, newest first, if it fails or is cancelled.

    Register each undo before its step, because an interrupted step may still have had its effect.
    An undo activity with no `retry` option is retried until it succeeds.

    ```python
    async with Saga() as saga:
        saga.undo(release_slot, submission.id)
        await reserve_slot(submission)
        await publish(submission)
    ```
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self.errors: list[BaseException] = []
        """The errors of undo steps that failed."""

    def undo(self, step: Callable[P, object], /, *args: P.args, **keywords: P.kwargs) -> None:
        """Register an undo step, which is an activity or any workflow function, and its arguments.

        ```python
        saga.undo(refund, order.id, reason="cancelled")
        ```
        """
        if not callable(step):
            raise TypeError(
                "Pass the undo step and its arguments separately: saga.undo(refund, order)."
            )
        self._undo.append(partial(step, *args, **keywords))

    async def __aenter__(self) -> Self:
        self._runtime = current("Saga")
        self._outer = SCOPES.get()
        SCOPES.set((*self._outer, self))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        SCOPES.set(self._outer)
        if error is None:
            # If a cancel arrived in the same turn as the last result, the saga still undoes.
            if self._runtime.take_pending_cancel():
                await self._unwind()
                raise asyncio.CancelledError
        elif isinstance(error, GeneratorExit):
            return  # The enclosing generator was closed early, which counts as a `return`.
        elif self._runtime.should_undo(error) and await self._unwind():
            raise asyncio.CancelledError from error

    async def _unwind(self) -> bool:
        """Undo in a separate task that cannot be cancelled. Return whether a cancel arrived."""
        work = asyncio.create_task(self._undo_all())
        interrupted = False
        self._runtime.begin_undo()
        while not work.done():
            try:
                await asyncio.wait([work])
            except asyncio.CancelledError:
                interrupted = True
        self._runtime.end_undo()
        work.result()
        return interrupted

    async def _undo_all(self) -> None:
        UNDOING.set(True)
        # Wait before each undo: a task that the block started may still add steps and undos.
        await self._runtime.wait_for_steps(self)
        while self._undo:
            try:
                result = self._undo.pop()()
                if inspect.isawaitable(result):
                    await result
            except (Exception, asyncio.CancelledError) as error:
                if not self._runtime.should_undo(error):
                    raise
                self.errors.append(error)
                self._runtime.undo_failed(failure_of(error))
                logger.error("An undo step failed: %s", error)
            await self._runtime.wait_for_steps(self)
