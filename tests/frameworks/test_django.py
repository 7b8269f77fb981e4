"""A real Django project on Postgres: its web server, its workers, its commands and its tests."""

import httpx
import pytest

from tests.frameworks.support import DjangoProject, gunicorn
from tests.space import until

pytestmark = pytest.mark.long

IN_THE_SHELL = """
import os, time
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import OperationalError, connection, connections, transaction
from django.test import SimpleTestCase, override_settings
from driftway.client import UsageError
from shop.views import workflows

raises = SimpleTestCase().assertRaisesMessage
with raises(UsageError, "transaction.atomic(using='default')"), transaction.atomic("reports"):
    workflows.start("Fulfil", "x", connection=connection)
with raises(UsageError, "is to sqlite"), transaction.atomic("reports"):
    workflows.start("Fulfil", "x", connection=connections["reports"])
with override_settings(DRIFTWAY={"redis_url": ""}), raises(ImproperlyConfigured, "'REDIS_URL'?"):
    workflows.list()
with override_settings(DRIFTWAY={"DATABASE": "x"}), raises(ImproperlyConfigured, "reports"):
    workflows.list()
keys = {"PAYLOAD_KEYS": ["a2tr" * 10 + "a2s="], "REDIS_URL": "redis://localhost"}
with override_settings(DRIFTWAY=keys):
    assert workflows.settings.envelope.codec is not None
with raises(CommandError, "missing"):
    call_command("dw", "workflow:result", "missing")
assert "DW_DATABASE_URL" not in os.environ
print([workflows.run(id).result(20) for id in ("first", "after")])
assert workflows.start("count_orders").result(60) == 2

with transaction.atomic():
    connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    waiting = workflows.start("Fulfil", "waiting", 86400)
    with raises(OperationalError, "could not serialize"):
        workflows.start("Fulfil", "waiting", id=waiting.id, connection=connection)
while not waiting.describe().pending_timers:
    time.sleep(0.01)
"""


@pytest.fixture
def project(space):
    with DjangoProject(space) as project:
        yield project


async def test_under_gunicorn_a_row_and_its_run_commit_together(space, project):
    project.run("manage.py", "migrate")
    worker = await project.worker("--settings=settings")

    def shipped(count):
        return project.sql("SELECT state FROM shop_order") == [("shipped",)] * count

    with gunicorn(space.folder, project.env, "wsgi") as web:
        assert web.post("/orders/first").status_code == 201
        await until(lambda: shipped(1))
        assert web.post("/orders/refused?refuse").status_code == 201
        with pytest.raises(httpx.TransportError):
            web.post("/orders/killed?die")
        # The activities get one attempt each, and their persistent connections are now broken.
        assert project.sql(
            "SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND query LIKE 'UPDATE \"shop_order\"%'"
        ) == [(True,), (True,)]
        assert web.post("/orders/after").status_code == 201
        await until(lambda: shipped(2))

    both = [("after",), ("first",)]
    assert project.sql("SELECT name FROM shop_order ORDER BY 1") == both
    assert project.sql(f"SELECT workflow_id FROM {space.namespace}.runs ORDER BY 1") == both
    assert str([[1, 1, "kept"]] * 2) in project.run("manage.py", "shell", "-c", IN_THE_SHELL)
    await worker.stop()
    # The old build is imported in a process of its own, which must set Django up too.
    project.run("manage.py", "dw", "check", "--against", ".")


def test_djangos_test_runner(project):
    assert "Ran 5 tests" in project.run("manage.py", "test", "shop.checks")


def test_pytest_django(project):
    options = ["--ds=settings", "-p", "no:schemathesis", "-k", "fixture or pending"]
    assert "2 passed" in project.run("-m", "pytest", "shop/checks.py", *options)
