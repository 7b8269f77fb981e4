"""The project's own tests, for `manage.py test` and for pytest-django."""

import time

from asgiref.sync import sync_to_async
from django.db import connection, connections, transaction
from django.test import TestCase, TransactionTestCase

from driftway.client import AlreadyStartedError, UsageError
from driftway.testing.django import WorkflowTestMixin
from shop.models import Order
from shop.views import workflows
from shop.workflows import Fulfil, count_orders, ship


class Checks:
    def test_a_view_starts_a_run_whose_activities_see_its_row(self):
        self.client.post("/orders/refused?refuse")
        self.client.post("/orders/a?wait=86400")
        self.assertEqual([run.id for run in self.workflows.list()], ["a"])
        self.assertEqual(Order.objects.get().state, "new")
        self.workflows.sleep(3600)
        self.assertEqual(Order.objects.get().state, "packed")
        self.assertEqual(self.workflows.run("a").result(), [1, 1, "kept"])
        self.assertEqual(Order.objects.get().state, "shipped")
        self.assertEqual(workflows.start(count_orders).result(), 1)


class InATransaction(Checks, WorkflowTestMixin, TestCase):
    def test_calls_are_refused_as_in_production(self):
        with self.assertRaisesRegex(UsageError, "transaction.atomic"):
            workflows.start(Fulfil, "a", connection=connection)
        with transaction.atomic():
            workflows.start(Fulfil, "a", id="a", connection=connections["default"])
            with self.assertRaises(AlreadyStartedError):
                workflows.start(Fulfil, "a", id="a", connection=connection)
        self.workflows.replace(ship, lambda name: 7)
        self.assertEqual(workflows.run("a").result(), [0, 7])

    async def test_an_async_test_waits_on_its_own_thread(self):
        await self.async_client.post("/orders/a?wait=86400")
        with self.assertRaisesRegex(UsageError, "sync_to_async"):
            self.workflows.sleep()
        await sync_to_async(self.workflows.sleep)(3600)
        self.assertEqual((await Order.objects.aget()).state, "packed")
        self.assertEqual(await sync_to_async(self.workflows.run("a").result)(), [1, 1, "kept"])

    def test_a_run_may_be_left_with_an_activity_pending(self):
        self.client.post("/orders/a")
        while not self.workflows.run("a").describe().pending_activities:
            time.sleep(0.01)
        self.assertEqual(Order.objects.get().state, "new")


class WithRealCommits(Checks, WorkflowTestMixin, TransactionTestCase):
    pass


def test_the_fixture(client, django_workflows):
    client.post("/orders/a")
    assert django_workflows.run("a").result() == [1, 1, "kept"]
    assert Order.objects.get().state == "shipped"
