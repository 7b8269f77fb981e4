"""Checks of `django.tasks`: `enqueue_and_wait` with a real worker, and a `TestCase`."""

from contextlib import suppress
from datetime import timedelta

from django.db import transaction
from django.tasks import default_task_backend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.test import TestCase
from django.utils import timezone

from driftway.client import RunFailedError
from driftway.testing.django import WorkflowTestMixin
from shop import jobs
from shop.models import Order
from shop.views import workflows

check = TestCase()


def finished(result):
    with suppress(RunFailedError):
        workflows.run(result.id).result(30)
    result.refresh()
    return result


def enqueue_and_wait():
    with transaction.atomic():
        undone = jobs.count.enqueue()
        transaction.set_rollback(True)
    for id in (undone.id, ""):
        check.assertRaises(TaskResultDoesNotExist, default_task_backend.get_result, id)

    with transaction.atomic():
        Order.objects.create(name="a")
        confirmed = jobs.confirm.enqueue("a", state="confirmed")
        check.assertEqual(workflows.list(), [])
    check.assertEqual(finished(confirmed).return_value, 1)
    stored = jobs.confirm.get_result(confirmed.id)
    check.assertEqual((stored.args, stored.kwargs), (["a"], {"state": "confirmed"}))
    check.assertLessEqual(stored.enqueued_at, stored.started_at)
    check.assertEqual(finished(jobs.count.enqueue()).return_value, 1)

    failed = finished(jobs.find.enqueue("missing"))
    check.assertEqual((failed.status, failed.attempts), ("FAILED", 1))
    check.assertEqual(failed.errors[0].exception_class_path, "shop.models.Order.DoesNotExist")
    check.assertIn("in find", failed.errors[0].traceback)

    retried = finished(jobs.flaky.enqueue())
    check.assertEqual((retried.return_value, retried.attempts), (retried.id, 3))
    check.assertEqual(len(workflows.list(attributes={"task": "shop.jobs.flaky"})), 1)


class Tasks(WorkflowTestMixin, TestCase):
    def test_a_deferred_task_runs_when_its_time_comes(self):
        Order.objects.create(name="a")
        later = jobs.find.using(run_after=timezone.now() + timedelta(days=1))
        with transaction.atomic():
            result = later.enqueue("a")
        counted = jobs.count.enqueue()
        self.workflows.sleep(timedelta(hours=23))
        result.refresh()
        counted.refresh()
        self.assertEqual((result.status, counted.return_value), ("READY", 1))
        self.workflows.sleep(timedelta(hours=2))
        result.refresh()
        self.assertEqual(result.return_value, "new")
