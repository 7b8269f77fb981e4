"""Delivers signals and updates to their handlers, and records the replies to updates."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from driftway.model.errors import NondeterminismError, PayloadError, UsageError
from driftway.model.events import (
    MessageRejected,
    SignalReceived,
    UpdateCompleted,
    UpdateFailed,
    UpdateReceived,
    UpdateRefused,
)
from driftway.model.failures import Failure, failure_of, is_failure, storable
from driftway.model.locations import format_location
from driftway.replay.runtime import CURRENT_HANDLER, WorkflowRuntime
from driftway.replay.state import Skipped
from driftway.workflow.declare import Handler, HandlerKind

Received = SignalReceived | UpdateReceived

_UNFINISHED = Failure("CancelledError", "The run closed before the update finished.")


class Handlers:
    """Owns the tasks of one run's async handlers. `Execution` passes it each message."""

    def __init__(self, runtime: WorkflowRuntime) -> None:
        self._runtime = runtime
        self._state = runtime.state
        self.running: dict[asyncio.Task[Any], Received] = {}

    def deliver(self, message: Received) -> bool:
        """Run the handler up to its first wait, so that messages take effect in order.

        Return False if the message was rejected, or a validator refused it.
        """
        state, interface = self._state, self._state.definition.interface
        kind: HandlerKind = "signal" if isinstance(message, SignalReceived) else "update"
        handler = interface.handlers.get((kind, message.name))
        try:
            if handler is None:
                missing = interface.missing(kind, message.name)
                if state.replaying:
                    raise NondeterminismError(
                        f"{missing} History has one, so put its handler back, or give the renamed "
                        f'handler name="{message.name}" or aliases=["{message.name}"].'
                    )
                raise PayloadError(missing)
            if not state.replaying:
                message = state.with_ignored_fields(message)
            args = state.decode_message(handler.signature, message)
        except PayloadError as error:
            if state.replaying:
                raise
            self._reject(message, storable(str(error)))
            return False
        if message.ignored and not state.replaying:
            state.note_ignored_fields(handler.signature, message.ignored)
        validator = None if state.replaying else handler.validator
        if validator is not None and not self._validate(handler, validator, message):
            return False
        state.record_message(message)
        state.messages += 1
        context = Context()
        description = "a signal handler" if kind == "signal" else "an update handler"
        context.run(CURRENT_HANDLER.set, description)
        try:
            result = context.run(handler.fn, state.instance, *args)
        except BaseException as error:
            self._raised(message, error)
            return True
        if inspect.iscoroutine(result):
            loop = self._runtime.loop
            task = loop.create_task(self._await_handler(handler, message, result), context=context)
            self.running[task] = message
            loop.start_newest_task()
        else:
            self._returned(handler, message, result)
        return True

    def unfinished_signal(self) -> str | None:
        """Return the name of a signal whose handler is still running, if there is one."""
        return next((m.name for m in self.running.values() if type(m) is SignalReceived), None)

    def fail_unfinished_updates(self) -> None:
        """Reply to the updates whose handlers are still running when the run closes."""
        for message in self.running.values():
            if isinstance(message, UpdateReceived):
                self._reply(UpdateFailed(message.id, _UNFINISHED))

    def _validate(self, handler: Handler, validator: Callable[..., Any], message: Received) -> bool:
        state, runtime, refusal = self._state, self._runtime, None
        with runtime.undoing_changes(validator):
            try:
                # Decoded again, so that the handler does not see what the validator changes.
                args = state.decode_message(handler.signature, message)
                Context().run(
                    state.call_read_only, "an update's validator", validator, state.instance, *args
                )
            except Exception as error:
                refusal = UpdateRefused(message.id, failure_of(error))
        if runtime.irreversible_change is not None:
            code = inspect.unwrap(validator).__code__
            raise UsageError(
                f"The validator of {message.name!r} "
                f"({format_location(code.co_filename, code.co_firstlineno)}"
                f") changed a {runtime.irreversible_change}. Replay skips validators, so they may "
                "only read. Make the change in the update's handler."
            )
        if refusal is not None:
            state.replies.append(refusal)
        return refusal is None

    async def _await_handler(
        self, handler: Handler, message: Received, coroutine: Awaitable[Any]
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            result = await coroutine
        except BaseException as error:
            self._raised(message, error)
        else:
            self._returned(handler, message, result)
        finally:
            del self.running[task]

    def _reject(self, message: Received, reason: str) -> None:
        """Refuse an update to its caller. Set a signal aside, as its sender has already left."""
        state, fields = self._state, (message.id, message.name, message.args, reason)
        if isinstance(message, UpdateReceived):
            state.replies.append(UpdateRefused(message.id, Failure("PayloadError", reason)))
            state.record(MessageRejected("update", *fields))
            state.note_skipped(Skipped(reason, worth_waiting=False))
            return
        earlier = state.set_aside or {}
        if message.id in earlier:
            return
        # The run waits once for each name, or a steady sender would keep it blocked.
        first = message.checked and all(other.name != message.name for other in earlier.values())
        rejected = MessageRejected("signal", *fields, set_aside=True)
        state.record(rejected)
        state.set_signal_aside(rejected)
        state.note_skipped(Skipped(reason, worth_waiting=first))

    def _returned(self, handler: Handler, message: Received, result: object) -> None:
        state = self._state
        if isinstance(message, UpdateReceived) and (state.live or state.on_replayed_result):
            try:
                encoded = Raw(handler.signature.result.encode(result))
            except PayloadError as error:
                state.fail(error)
            else:
                self._reply(UpdateCompleted(message.id, encoded))

    def _raised(self, message: Received, error: BaseException) -> None:
        if isinstance(message, UpdateReceived):
            if is_failure(error):
                self._reply(UpdateFailed(message.id, failure_of(error)))
                return
            self._reply(UpdateFailed(message.id, _UNFINISHED))
        if not isinstance(error, asyncio.CancelledError):
            self._runtime.lifecycle.raised(error)
            if (block := self._state.block) is not None and self._state.error is error:
                self._state.block = replace(block, message_id=message.id)

    def _reply(self, reply: UpdateCompleted | UpdateFailed) -> None:
        state = self._state
        if state.live:
            state.record(reply)
            state.replies.append(reply)
        elif state.on_replayed_result is not None and not state.halted:
            state.on_replayed_result(reply)
