"""Redis servers on loopback ports, and a workload that shows whether Redis carries its messages."""

import socket
import subprocess
from contextlib import suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from driftway.client import NoWorkerError, UnavailableError
from driftway.workflow import Workflow, activity, query, wait_condition
from tests.space import until


@activity
async def greet() -> str:
    return "hello"


class Echo(Workflow):
    async def handle(self) -> None:
        await wait_condition(lambda: False)

    @query
    def repeat(self, text: str, times: int) -> str:
        return text * times


class Greet(Workflow):
    async def handle(self, queue: str) -> str:
        return await greet.options(queue=queue)()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Node:
    """A Redis server or a sentinel, which is killed when `stack` closes."""

    def __init__(self, stack, program, folder, lines, *flags, password=None):
        self.port = free_port()
        folder = folder / str(self.port)
        folder.mkdir()
        config = folder / "redis.conf"
        login = [f"requirepass {password}"] if password else []
        common = [f"port {self.port}", "bind 127.0.0.1", "ignore-warnings ARM64-COW-BUG"]
        config.write_text("\n".join([*common, *login, *lines]))
        self.process = stack.enter_context(
            subprocess.Popen([program, config, *flags], cwd=folder, stdout=subprocess.DEVNULL)
        )
        stack.callback(self.process.kill)
        retry = Retry(NoBackoff(), 3)  # Sentinel disconnects the clients of a server it promotes.
        self.client = stack.enter_context(
            redis.Redis(
                "127.0.0.1",
                self.port,
                password=password,
                protocol=2,
                retry=retry,
                retry_on_error=[redis.ConnectionError],
            )
        )

    def ask(self, *words):
        return self.client.execute_command(*words)

    def is_up(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def is_replicating(self):
        return self.client.info("replication").get("master_link_status") == "up"


def entries_read(server):
    """How many stream entries workers have taken from this server."""
    return sum(
        group["entries-read"] or 0
        for stream in server.scan_iter(_type="stream", count=1000)
        for group in server.xinfo_groups(stream)
    )


async def until_redis_carries_work(client, primary):
    """Wait until starts arrive through the primary's streams, and queries are answered."""
    before = entries_read(primary.client)

    async def start_was_read():
        assert await (await client.start(Greet, "default")).result() == "hello"
        return entries_read(primary.client) > before

    await until(start_was_read)
    run = await client.start(Echo)

    async def answered():
        with suppress(UnavailableError, NoWorkerError):
            return await run.query(Echo.repeat, "x", 500_000) == "x" * 500_000

    await until(answered)
