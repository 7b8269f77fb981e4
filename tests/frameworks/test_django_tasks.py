"""The backend for `django.tasks`, on a Python and a Django that are new enough to have it."""

import os
import subprocess

import pytest

from tests.e2e.deployments.setups import fetched
from tests.e2e.faults.fleet import ROOT
from tests.frameworks.support import DjangoProject


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_tasks_run_on_a_worker_and_in_a_test_case(space, tmp_path_factory):
    venv = tmp_path_factory.mktemp("django") / "venv"
    python, env = venv / "bin" / "python", os.environ | {"UV_PROJECT_ENVIRONMENT": str(venv)}
    for command in (
        ["sync", "--frozen", "--no-default-groups", "--python", fetched("python=3.14") / "python"],
        ["pip", "install", "--python", python, "django>=6,<7", "psycopg[binary]"],
    ):
        subprocess.run([ROOT / "scripts" / "uv", *command, "--quiet"], env=env, check=True)
    with DjangoProject(space, python) as project:
        project.run("manage.py", "migrate")
        worker = await project.worker("--processes", "2")
        script = "from shop.task_checks import enqueue_and_wait; enqueue_and_wait()"
        project.run("manage.py", "shell", "-c", script)
        await worker.stop()
        assert "Ran 2 tests" in project.run("manage.py", "test", "shop.task_checks")
