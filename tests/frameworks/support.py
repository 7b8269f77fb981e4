"""Runs the Django project in `project/`, and web applications under gunicorn."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.space import PATIENCE


class DjangoProject:
    """A copy of the project with a database of its own. Only its settings configure Driftway."""

    def __init__(self, space, python=sys.executable):
        self.space, self.python, self.name = space, python, space.namespace
        shutil.copytree(Path(__file__).with_name("project"), space.folder, dirs_exist_ok=True)
        server = conninfo_to_dict(space.servers.database_url)
        database = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": self.name,
            "CONN_MAX_AGE": 600,
            **{key.upper(): server.get(key, "") for key in ("user", "password", "host", "port")},
        }
        driftway = {"REDIS_URL": space.servers.redis_url, "NAMESPACE": space.namespace}
        self.env = {name: value for name, value in space.env().items() if name[:3] != "DW_"} | {
            "SHOP_SETTINGS": json.dumps({"database": database, "driftway": driftway}),
            "DW_TEST_DATABASE_URL": space.servers.database_url,
            "DW_TEST_REDIS_URL": space.servers.redis_url,
        }

    def __enter__(self):
        self._on_server(f"CREATE DATABASE {self.name}")
        return self

    def __exit__(self, *exception):
        self._on_server(f"DROP DATABASE {self.name} WITH (FORCE)")

    def _on_server(self, statement):
        with psycopg.connect(self.space.servers.database_url, autocommit=True) as connection:
            connection.execute(statement)

    def sql(self, statement):
        url = make_conninfo(self.space.servers.database_url, dbname=self.name)
        with psycopg.connect(url) as connection:
            return connection.execute(statement).fetchall()

    def run(self, *args):
        done = subprocess.run(
            [self.python, *args],
            cwd=self.space.folder,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=PATIENCE * 3,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    async def worker(self, *args):
        command = [self.python, "manage.py", "dw", "worker", *args]
        return await self.space.launch(command, self.space.folder, self.env).ready()


@contextmanager
def gunicorn(folder, env, app):
    """Serve the app from one preloaded worker process, and yield an HTTP client for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            sys.executable,
            "-m",
            "gunicorn",
            "--preload",
            f"--bind=fd://{listener.fileno()}",
        ]
        server = subprocess.Popen(
            [*command, app],
            cwd=folder,
            env=env | {"HOME": str(folder)},
            pass_fds=[listener.fileno()],
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as web:
            yield web
    finally:
        server.terminate()
        server.wait()
