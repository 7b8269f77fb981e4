"""Workflows in Django's `TestCase` and under pytest-django."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from datetime import datetime
from typing import Any, Self
from unittest import TestCase
from unittest.mock import patch

from django.db import connections

from driftway.client import RunSummary, SyncClient, SyncRun, UsageError
from driftway.client.loop_thread import CallerThread, loop_thread
from driftway.definition import load_app
from driftway.devserver import ServerUrls
from driftway.extras.django import conf
from driftway.model.names import Duration
from driftway.store.drivers import Driver
from driftway.testing.django_transactions import MirroredTransaction
from driftway.testing.environment import WorkflowEnvironment
from driftway.worker.activities.django_connections import TestThread
from driftway.worker.worker import Served, app_of
from driftway.workflow import Activity


class DjangoWorkflows:
    """A `WorkflowEnvironment` that serves the installed apps, for a test that is not async.

    Activities run on the test's own thread while it waits in `result`, `update` or `sleep`, so they
    see the test's rows, and their writes are rolled back with it. Keywords go to the environment.

    ```python
    with DjangoWorkflows() as workflows:
        self.client.post("/orders/7/pay")
        assert workflows.run("order-7").result() == "shipped"
    ```
    """

    def __init__(self, *served: Served, servers: ServerUrls | None = None, **options: Any) -> None:
        app = app_of(served) if served else load_app(",".join(conf.served_modules()))
        # Another process could not see the test's rows. A replacement always runs in this one.
        in_this_process = {name: each for name, each in app.activities.items() if each.executor}
        options["replace"] = {**in_this_process, **(options.get("replace") or {})}
        self._environment = WorkflowEnvironment(app, servers=servers, **options)
        self._thread = CallerThread()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(patch.object(TestThread, "executor", self._thread))
            stack.enter_context(
                patch.dict(CallerThread.while_waiting, {threading.get_ident(): self._thread})
            )
            self._open(stack)
            self._client = stack.enter_context(SyncClient())
            url = self._client.settings.database_url
            mirrors = {c.alias: MirroredTransaction(c, url, stack) for c in connections.all()}
            stack.enter_context(
                patch.object(Driver, "django_stand_in", lambda c: mirrors[c.alias].driver())
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _open(self, stack: ExitStack) -> None:
        opened: Future[None] = Future()
        closing: Future[None] = Future()

        async def hold() -> None:  # The task that enters the environment must also leave it.
            async with self._environment:
                opened.set_result(None)
                await asyncio.wrap_future(closing)

        held = loop_thread().submit(hold())
        wait([opened, held], return_when=FIRST_COMPLETED)
        if not opened.done():
            held.result()
        stack.callback(held.result)
        stack.callback(closing.set_result, None)

    def run(self, id: str) -> SyncRun[Any]:
        """Return a handle on a workflow id. Time skips while the test waits for its result."""
        return SyncRun(self._environment.client.run(id), self._client)

    def sleep(self, duration: Duration = 0) -> None:
        """Skip this much time, and run all that comes due. By default, finish the current work."""
        if CallerThread.while_waiting.get(threading.get_ident()) is not self._thread:
            raise UsageError(
                "sleep() must be called on the test's thread, where it runs the activities. In an "
                "async test, use `await sync_to_async(workflows.sleep)(...)`."
            )
        loop_thread().wait(self._environment.sleep(duration))

    def now(self) -> datetime:
        """Return the environment's current time, which includes the time skipped."""
        return loop_thread().call(self._environment.now())

    def replace(self, activity: Activity[..., Any] | str, fake: Callable[..., Any]) -> None:
        """From now on, run `fake` in place of the activity."""
        self._environment.replace(activity, fake)

    def list(self, **filters: Any) -> list[RunSummary]:
        """List the runs that the test has started, as `Client.list` does."""
        return self._client.list(**filters)


class WorkflowTestMixin(TestCase):
    """Gives each test of a Django `TestCase` its own `DjangoWorkflows`, as `self.workflows`.

    ```python
    class OrderTests(WorkflowTestMixin, TestCase):
        def test_shipping(self):
            self.client.post("/orders/7/pay")
            self.assertEqual(self.workflows.run("order-7").result(), "shipped")
    ```
    """

    workflows: DjangoWorkflows

    def setUp(self) -> None:
        super().setUp()
        self.workflows = self.enterContext(DjangoWorkflows())
