"""One namespace, and the clients, workers and commands that a test runs against it."""

import asyncio
import inspect
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import redis

from driftway.client import Client
from driftway.model.config.settings import load_settings
from driftway.model.events import SignalReceived
from driftway.model.payloads.serializer import encode_untyped_args
from driftway.store import schema
from driftway.store.database import Database
from driftway.store.writes import runs

DW = [sys.executable, "-m", "driftway.cli"]
PATIENCE = 30


async def until(check, what=None, seconds=PATIENCE):
    """Poll until `check()`, plain or async, returns something true, and return that."""
    give_up = time.monotonic() + seconds
    while True:
        found = check()
        if inspect.isawaitable(found):
            found = await found
        if found:
            return found
        assert time.monotonic() < give_up, f"never happened: {what or inspect.getsource(check)}"
        await asyncio.sleep(0.01)


class WorkerProcess:
    """A real `dw worker`."""

    def __init__(self, command, folder, env):
        self._log = folder / f"worker-{uuid.uuid4().hex[:8]}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    @property
    def log(self):
        return self._log.read_text()

    async def ready(self, times=1):
        """Wait until this many worker processes have logged that they are ready."""
        await until(
            lambda: self.log.count("Worker is ready") >= times or self.process.poll() is not None
        )
        assert self.process.poll() is None, self.log
        return self

    def send(self, number):
        self.process.send_signal(number)

    async def exited(self):
        await until(lambda: self.process.poll() is not None)
        return self.process.returncode

    async def stop(self):
        self.send(signal.SIGTERM)
        assert await self.exited() == 0, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()


async def signal_unchecked(client, id, name, *args):
    """Store a signal as a client of schema 9 does: with no check that any build accepts it."""
    signal = SignalReceived(uuid.uuid4().hex, name, encode_untyped_args(args, name))
    message = runs.NewMessage(id, None, signal.id, client.settings.envelope.write(signal), None, 99)
    database = Database(client.settings, retry_seconds=PATIENCE)
    try:
        await runs.send(database, [message])
    finally:
        await database.close()


class Space:
    def __init__(self, servers, folder, *, tidy=True):
        self.servers = servers
        self.folder = folder
        self.namespace = f"test_{uuid.uuid4().hex[:12]}"
        self.options = {
            "database_url": servers.database_url,
            "redis_url": servers.redis_url,
            "namespace": self.namespace,
        }
        self._tidy = tidy
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for worker in self._processes:
            worker.kill()
        if self._tidy:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, self._with_database(schema.drop)).result()
            with self.redis() as server:
                for key in server.scan_iter(f"{self.namespace}:*"):
                    server.delete(key)

    def redis(self):
        return redis.Redis.from_url(self.servers.redis_url)

    def database(self, **options):
        return Database(load_settings(**self.options), retry_seconds=PATIENCE, **options)

    async def _with_database(self, work):
        database = self.database()
        try:
            return await work(database)
        finally:
            await database.close()

    async def migrate(self):
        await self._with_database(schema.migrate)

    async def sql(self, statement, *args):
        """Rows as tuples. Write `driftway.` for this namespace."""
        rows = await self._with_database(lambda database: database.fetch(statement, *args))
        return [tuple(row) for row in rows]

    def client(self, **options):
        return Client(**self.options, **options)

    def worker(self, *items, **options):
        """A worker in this process, for `async with`."""
        from driftway.worker import Worker

        return Worker(*items, **{**self.options, "drain": 1, **options})

    def env(self, marker=None, supported=None, ttl=None):
        named = {
            "DW_DATABASE_URL": self.servers.database_url,
            "DW_REDIS_URL": self.servers.redis_url,
            "DW_NAMESPACE": self.namespace,
            "DW_V2_CURRENT_COMPATIBILITY": marker,
            "DW_V2_SUPPORTED_COMPATIBILITIES": supported,
            "DW_V2_COMPATIBILITY_HEARTBEAT_TTL": ttl,
        }
        env = {name: value for name, value in os.environ.items() if not name.startswith("DW_")}
        return env | {name: str(value) for name, value in named.items() if value is not None}

    def write(self, module, source):
        """Save a module where this namespace's workers and commands can import it."""
        (self.folder / f"{module}.py").write_text(textwrap.dedent(source))
        return module

    def launch(self, command, folder, env):
        """Start a process, which is killed at the end of the test if it still runs."""
        process = WorkerProcess(command, folder, env)
        self._processes.append(process)
        return process

    async def spawn(self, app, *args, **settings):
        """Start `dw worker APP` and wait until it is ready."""
        worker = self.launch([*DW, "worker", app, *args], self.folder, self.env(**settings))
        return await worker.ready()

    def dw(self, *args, **settings):
        return subprocess.run(
            [*DW, *args],
            cwd=self.folder,
            env=self.env(**settings),
            capture_output=True,
            text=True,
            timeout=PATIENCE * 2,
        )
