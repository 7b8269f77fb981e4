"""Signals and updates on their way to their handlers."""

import asyncio
import inspect
from collections.abc import Awaitable
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from driftway.model.errors import NondeterminismError, PayloadError, UsageError
from driftway.model.events import (
    MessageRejected,
    Reply,
    SignalReceived,
    UpdateCompleted,
    UpdateFailed,
    UpdateReceived,
    UpdateRefused,
)
from driftway.model.failures import Failure, failure_of, is_failure, storable
from driftway.model.locations import place
from driftway.workflow.declare import Handler

if TYPE_CHECKING:
    from driftway.replay.execution import Execution

HANDLING: ContextVar[str | None] = ContextVar("handling", default=None)
"""The kind of handler that the running code was called from. Tasks that it starts inherit it."""

_UNFINISHED = Failure("CancelledError", "The run closed before the update finished.")


class Handlers:
    def __init__(self, run: "Execution") -> None:
        self._run = run
        self.running: dict[asyncio.Task[Any], SignalReceived | UpdateReceived] = {}

    def deliver(self, message: SignalReceived | UpdateReceived) -> bool:
        """Run the handler up to its first wait, so that messages take effect in order.

        False if the message was turned away.
        """
        run, interface = self._run, self._run.definition.interface
        kind = "signal" if isinstance(message, SignalReceived) else "update"
        handler = interface.handlers.get((kind, message.name))  # type: ignore[arg-type]
        try:
            if handler is None:
                missing = interface.missing(kind, message.name)  # type: ignore[arg-type]
                if run.journal.replaying:
                    raise NondeterminismError(f"{missing} History has one: put its handler back.")
                raise PayloadError(missing)
            args = handler.signature.decode(message.args)
        except PayloadError as error:
            if run.journal.replaying:
                raise
            self._reject(message, storable(str(error)))
            return False
        validates = handler.validator is not None and not run.journal.replaying
        if validates and not self._validate(handler, message):
            return False
        run.journal.record(message)
        run.messages += 1
        context = Context()
        context.run(HANDLING.set, f"a {kind} handler" if kind == "signal" else "an update handler")
        try:
            result = context.run(handler.fn, run.instance, *args)
        except BaseException as error:
            self._raised(message, error)
            return True
        if inspect.iscoroutine(result):
            task = run.loop.create_task(self._finish(handler, message, result), context=context)
            self.running[task] = message
            run.loop.run_newest()
        else:
            self._returned(handler, message, result)
        return True

    def _validate(self, handler: Handler, message: SignalReceived | UpdateReceived) -> bool:
        run, validator, refusal = self._run, handler.validator, None
        assert validator is not None
        with run.leaving_no_trace(validator):
            try:
                args = handler.signature.decode(message.args)  # Its own copy, to change or not.
                Context().run(run.reading, "an update's validator", validator, run.instance, *args)
            except Exception as error:
                refusal = UpdateRefused(message.id, failure_of(error))
        if run.spoiled is not None:
            code = inspect.unwrap(validator).__code__
            raise UsageError(
                f"The validator of {message.name!r} ({place(code.co_filename, code.co_firstlineno)}"
                f") changed a {run.spoiled}. Replay skips validators, so they may only read. "
                "Make the change in the update's handler."
            )
        if refusal is not None:
            run.replies.append(refusal)
        return refusal is None

    def waiting_signal(self) -> str | None:
        """The name of a signal whose handler has not finished."""
        return next((m.name for m in self.running.values() if type(m) is SignalReceived), None)

    def abandon(self) -> None:
        """The run is closing over handlers that would not stop. Their callers must hear."""
        for message in self.running.values():
            if isinstance(message, UpdateReceived):
                self._reply(UpdateFailed(message.id, _UNFINISHED))

    async def _finish(
        self, handler: Handler, message: SignalReceived | UpdateReceived, work: Awaitable[Any]
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            result = await work
        except BaseException as error:
            self._raised(message, error)
        else:
            self._returned(handler, message, result)
        finally:
            del self.running[task]

    def _reject(self, message: SignalReceived | UpdateReceived, reason: str) -> None:
        if isinstance(message, UpdateReceived):
            self._run.replies.append(UpdateRefused(message.id, Failure("PayloadError", reason)))
            event = MessageRejected("update", message.id, message.name, message.args, reason)
        else:
            event = MessageRejected("signal", message.id, message.name, message.args, reason)
        self._run.journal.record(event)

    def _returned(
        self, handler: Handler, message: SignalReceived | UpdateReceived, result: object
    ) -> None:
        wanted = not self._run.silent or self._run.on_replayed_result is not None
        if isinstance(message, UpdateReceived) and wanted:
            try:
                self._reply(
                    UpdateCompleted(message.id, Raw(handler.signature.result.encode(result)))
                )
            except PayloadError as error:
                self._run.journal.fail(error)

    def _raised(self, message: SignalReceived | UpdateReceived, error: BaseException) -> None:
        cancelled = isinstance(error, asyncio.CancelledError)
        if isinstance(message, UpdateReceived):
            if is_failure(error):
                self._reply(UpdateFailed(message.id, failure_of(error)))
                return
            self._reply(UpdateFailed(message.id, _UNFINISHED))
        if not cancelled:
            self._run.raised(error)

    def _reply(self, reply: Reply) -> None:
        assert not isinstance(reply, UpdateRefused)
        if not self._run.silent:
            self._run.journal.record(reply)
            self._run.replies.append(reply)
        elif self._run.on_replayed_result is not None and not self._run.loop.halted:
            self._run.on_replayed_result(reply)
