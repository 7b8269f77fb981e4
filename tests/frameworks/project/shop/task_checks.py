"""Checks of `django.tasks`: `enqueue_and_wait` with a real worker, and a `TestCase`."""

from contextlib import suppress
from datetime import timedelta
from unittest.mock import patch

from django.conf import settings
from django.db import transaction
from django.tasks import default_task_backend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.test import TestCase, override_settings
from django.utils import timezone

from driftway.client import RunFailedError
from driftway.extras.django.conf import database_url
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
    check.assertLessEqual(failed.enqueued_at, failed.started_at)
    check.assertIn("in find", failed.errors[0].traceback)

    retried = finished(jobs.flaky.enqueue())
    check.assertEqual((retried.return_value, retried.attempts), (retried.id, 3))
    check.assertEqual(len(workflows.list(attributes={"task": "shop.jobs.flaky"})), 1)

    # Under another URL, the database is not known to be Django's, so the task waits for the commit.
    elsewhere = settings.DRIFTWAY | {"DATABASE_URL": f"{database_url()}&application_name=other"}
    with override_settings(DRIFTWAY=elsewhere):
        with transaction.atomic():
            Order.objects.create(name="b")
            counted = jobs.count.enqueue()
            check.assertRaises(TaskResultDoesNotExist, counted.refresh)
        check.assertEqual(finished(counted).return_value, 2)


class Tasks(WorkflowTestMixin, TestCase):
    def test_a_task_waits_for_a_build_that_has_it(self):
        result = jobs.count.enqueue()
        with patch.object(jobs, "count", None):
            self.workflows.sleep(12)
        result.refresh()
        self.assertEqual(result.status, "READY")
        self.workflows.sleep(12)
        result.refresh()
        self.assertEqual((result.return_value, result.attempts), (0, 1))

    def test_a_deferred_task_runs_when_its_time_comes(self):
        Order.objects.create(name="a")
        later = jobs.find.using(run_after=timezone.now() + timedelta(days=1), priority=7)
        with transaction.atomic():
            result = later.enqueue("a")
        self.assertEqual(later.get_result(result.id).task.priority, 7)
        counted = jobs.count.enqueue()
        self.workflows.sleep(timedelta(hours=23))
        result.refresh()
        counted.refresh()
        self.assertEqual((result.status, counted.return_value), ("READY", 1))
        self.workflows.sleep(timedelta(hours=2))
        result.refresh()
        self.assertEqual(result.return_value, "new")
