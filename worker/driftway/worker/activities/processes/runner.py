"""The main program of an activity process.

Plain activities run on the main thread, so they can use signals. The lifespan and async activities
run on an event loop in another thread.
"""

import asyncio
import contextvars
import faulthandler
import queue
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

import msgspec
from anyio.from_thread import BlockingPortal, start_blocking_portal
from msgspec import Raw

from driftway.client import Client, SyncClient
from driftway.client.connection import RETRY_SECONDS
from driftway.model import trace_context
from driftway.model.errors import PayloadError, UsageError
from driftway.model.failures import failure_of, retry_delay_of
from driftway.model.ids import chain_of_task
from driftway.store.database import Database
from driftway.worker.activities.django_connections import AsyncOrmCalls, run_here
from driftway.worker.activities.processes import logs
from driftway.worker.activities.processes.blobs import ProcessBlobs
from driftway.worker.activities.processes.channel import Channel
from driftway.worker.activities.processes.protocol import (
    Call,
    Completed,
    Deferred,
    Emitted,
    Failed,
    Ready,
    Reply,
    Setup,
    Stage,
    TokenIssued,
)
from driftway.worker.activities.processes.setup import rebuild_app, rebuild_settings
from driftway.worker.activities.resources import open_resources
from driftway.worker.forks import default_signals_in_forks
from driftway.workflow import Activity
from driftway.workflow.attempt import (
    ATTEMPT,
    NO_WAIT,
    Attempt,
    CompleteLater,
    Resources,
    UnreadableProgressError,
)
from driftway.workflow.blobs import BLOB_STORE, BlobStore
from driftway.workflow.functions import Unfinished, call_in_thread


class _ProcessAttempt(Attempt):
    """Tells the worker what the code reports. It has its own token, and not the secret."""

    __slots__ = ("_channel", "_token", "ended")

    def __init__(self, call: Call, channel: Channel, resources: Resources) -> None:
        known = call.name, call.workflow_id, call.key, call.attempt, call.progress, call.headers
        super().__init__(*known, resources=resources)
        self._channel = channel
        self._token = call.token
        self.ended = False
        """A thread that outlives its call must not report for the process's next one."""

    def heartbeat(self, progress: object = None) -> None:
        super().heartbeat(progress)
        if not self.ended:
            self._channel.heartbeat(None if progress is None else self.saved_progress)

    def emit_encoded(self, item: bytes) -> Awaitable[None]:
        # This blocks once the socket is full, as the worker stops reading while it has no room.
        if not (self.ended or self._channel.send(Emitted(item))):
            raise UsageError(
                f"emit() was called in a fork of the process of {self.name}. Return the value to "
                "the activity, and emit it there."
            )
        return NO_WAIT

    def token(self) -> str:
        if not (self.token_issued or self.ended):
            self.token_issued = True
            self._channel.send(TokenIssued())
        return self._token


class _WithoutClient:
    """Resources whose client would lack a plugin, and so might write plaintext."""

    def __init__(self, resources: Resources, missing: list[str]) -> None:
        self.deps = resources.deps
        self.draining = resources.draining
        self._missing = ", ".join(missing)

    def client(self) -> Client:
        raise self.error()

    def sync_client(self) -> SyncClient:
        raise self.error()

    def error(self) -> UsageError:
        return UsageError(
            f"This activity process has no client, as it cannot import the worker's {self._missing}"
            ". Keep that object in a global of one of the app's modules, or name it in its "
            "environment variable, such as DW_PAYLOAD_CODEC."
        )


def serve(descriptor: int) -> NoReturn:
    """Run calls until the worker closes the channel, then close the app's resources and exit."""
    faulthandler.enable()
    channel = Channel(descriptor)
    setup = channel.receive()
    if not isinstance(setup, Setup):
        sys.exit()
    logs.forward(channel.send, setup.log_levels)
    with default_signals_in_forks(), ExitStack() as stack:
        draining = asyncio.Event()
        try:
            app = rebuild_app(setup)
            settings, missing = rebuild_settings(setup)
            portal = stack.enter_context(start_blocking_portal())
            opening = portal.wrap_async_context_manager(open_resources(app, settings, draining))
            opened = stack.enter_context(opening)
        except BaseException as error:
            channel.send(_failed("code", error))
            sys.exit(1)
        resources: Resources = _WithoutClient(opened, missing) if missing else opened
        logs.forward(channel.send, setup.log_levels)  # The app may have added handlers.
        database = Database(settings, retry_seconds=RETRY_SECONDS, connections=2)
        stack.callback(portal.call, database.close)
        loop = portal.call(asyncio.get_running_loop)

        def blob_store(key: str) -> BlobStore:
            if missing:
                raise _WithoutClient(opened, missing).error()
            return ProcessBlobs(database, loop, chain_of_task(key))

        calls = queue.SimpleQueue[Call | None]()
        listening = channel, calls, lambda: portal.call(draining.set)
        threading.Thread(target=_listen, args=listening, daemon=True).start()
        channel.send(Ready())
        while (call := calls.get()) is not None:
            attempt, activity = _ProcessAttempt(call, channel, resources), app.activities[call.name]
            BLOB_STORE.set(partial(blob_store, call.key))
            with trace_context.under(call.trace):
                reply = contextvars.copy_context().run(_perform, activity, call, attempt, portal)
            attempt.ended = True
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            channel.send(reply)
            del call, reply  # Do not hold large payloads while idle.
    sys.exit()


def _listen(
    channel: Channel, calls: queue.SimpleQueue[Call | None], on_draining: Callable[[], None]
) -> None:
    with suppress(OSError):
        while (message := channel.receive()) is not None:
            if isinstance(message, Call):
                calls.put(message)
            else:
                on_draining()
            del message
    calls.put(None)


def _perform(
    activity: Activity[..., Any], call: Call, attempt: Attempt, portal: BlockingPortal
) -> Reply:
    ATTEMPT.set(attempt)
    stage: Stage = "arguments"
    try:
        args, keywords = activity.signature.decode_call(Raw(call.args), Raw(call.keywords))
        stage = "code"
        value = run_here(lambda: call_in_thread(activity.fn, args, keywords))
        if type(value) is Unfinished:
            value, raised = portal.call(_caught, value.finish)
            if raised is not None:
                raise raised
        stage = "result"
        return Completed(activity.signature.result.encode(value))
    except CompleteLater:
        return Deferred()
    except UnreadableProgressError as error:
        return _failed("progress", error)
    except BaseException as error:
        return _failed(stage if isinstance(error, PayloadError) else "code", error)


async def _caught(code: Callable[[], Awaitable[Any]]) -> tuple[Any, BaseException | None]:
    """An error such as `SystemExit` must fail the attempt, and not stop the event loop."""
    orm_calls = AsyncOrmCalls.for_current_task()
    try:
        return await code(), None
    except BaseException as error:
        return None, error
    finally:
        if orm_calls is not None:
            orm_calls.end()


def _failed(stage: Stage, error: BaseException) -> Failed:
    classes = [kind.__name__ for kind in type(error).__mro__]
    return Failed(stage, msgspec.json.encode(failure_of(error)), classes, retry_delay_of(error))
