"""Helpers for watching real servers and their owners."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import parse_qs, urlparse

import asyncpg
import psutil
import redis

OWNER = """
import json, sys
from driftway.devserver import LocalServers

with LocalServers(keep=sys.argv[1] if sys.argv[1:] else None) as servers:
    try:
        print(json.dumps([servers.database_url, servers.redis_url]), flush=True)
        sys.stdin.readline()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        sys.stdin.readline()
"""


def sql(url, statement):
    async def fetch():
        connection = await asyncpg.connect(url)
        try:
            return await connection.fetchval(statement)
        finally:
            await connection.close()

    return asyncio.run(fetch())


def command(url, *words):
    with redis.from_url(url, decode_responses=True) as client:
        return client.execute_command(*words)


def scratch_of(database_url):
    return Path(parse_qs(urlparse(database_url).query)["host"][0]).parent


@contextmanager
def owner_process(*arguments, python=sys.executable, **options):
    """A process that holds servers until its input closes, and their two URLs."""
    with subprocess.Popen(
        [python, "-c", OWNER, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as owner:
        yield owner, *json.loads(owner.stdout.readline())


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def survivors(processes, seconds=10):
    """Those still running after a wait. A container may have nobody to reap the dead."""

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while (alive := [p for p in processes if is_alive(p)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return alive
