"""Workers and clients follow the Redis primary, with no restart."""

import asyncio
import signal
from contextlib import ExitStack, closing

import pytest

from driftway.client import Client, UnavailableError
from driftway.devserver.account import postgres_account
from driftway.devserver.binaries import Binaries
from driftway.devserver.keeper import Keeper
from driftway.devserver.paths import make_scratch_folder
from driftway.routing.connection import RedisServer
from driftway.routing.streams import delete_streams
from tests.routing.support import Echo, Greet, Node, free_port, greet, until_redis_carries_work
from tests.space import until

pytestmark = [pytest.mark.anyio, pytest.mark.long]

SERVER = ['save ""', "repl-diskless-sync-delay 0"]


@pytest.fixture
def keeper():
    with closing(Keeper(make_scratch_folder(postgres_account()))) as keeper:
        yield keeper


@pytest.fixture
def start_node(tmp_path, keeper):
    program = Binaries(keeper, None).redis()
    with ExitStack() as stack:

        async def start(lines, *flags, **options):
            node = Node(stack, program, tmp_path, lines, *flags, **options)
            await until(node.is_up)
            return node

        yield start


@pytest.mark.parametrize("sentinel_password", [None, "secret"])
async def test_sentinel_replaces_a_frozen_primary(space, start_node, sentinel_password):
    lines = [*SERVER, "masterauth secret"]
    first = await start_node(lines, password="secret")
    second = await start_node([*lines, f"replicaof 127.0.0.1 {first.port}"], password="secret")
    await until(second.is_replicating)
    watch = [
        f"sentinel monitor main 127.0.0.1 {first.port} 1",
        "sentinel auth-pass main secret",
        "sentinel down-after-milliseconds main 2000",
        "sentinel failover-timeout main 3000",
    ]
    sentinel = await start_node(watch, "--sentinel", password=sentinel_password)
    await until(lambda: sentinel.client.sentinel_slaves("main"))
    hosts = f"127.0.0.1:{sentinel.port}"
    if sentinel_password is None:
        dead = await start_node([], "--sentinel")
        dead.process.send_signal(signal.SIGSTOP)
        hosts = f"127.0.0.1:{dead.port},{hosts}"
    url = f"Redis+Sentinel://:secret@{hosts}/main/0"
    async with (
        space.worker(Echo, Greet, greet, redis_url=url),
        Client(**space.options | {"redis_url": url}) as client,
    ):
        await until_redis_carries_work(client, first)
        first.process.send_signal(signal.SIGSTOP)
        await until(lambda: second.client.info("replication")["role"] == "master")
        await until_redis_carries_work(client, second)


async def test_a_cluster_is_followed_through_resharding_and_failovers(space, start_node, dw_in):
    buses = [free_port() for _ in range(3)]
    nodes = first, second, third = [
        await start_node([*SERVER, "cluster-enabled yes", f"cluster-port {bus}"]) for bus in buses
    ]
    ids = {node: node.ask("CLUSTER", "MYID") for node in nodes}
    for epoch, node in enumerate(nodes, 1):
        node.ask("CLUSTER", "SET-CONFIG-EPOCH", epoch)
    first.ask("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    for node, bus in zip(nodes, buses, strict=True):
        for other in set(nodes) - {node}:
            other.ask("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
    for node in nodes:
        await until(lambda node=node: b"cluster_state:ok" in node.ask("CLUSTER", "INFO"))
        await until(
            lambda node=node: all(id in node.ask("CLUSTER", "NODES") for id in ids.values())
        )
    third.ask("CLUSTER", "REPLICATE", ids[second])
    async with (
        space.worker(
            Echo, Greet, greet, queues=["default", "b"], redis_url=f"redis://127.0.0.1:{first.port}"
        ),
        Client(**space.options | {"redis_url": f"redis://127.0.0.1:{second.port}"}) as client,
    ):
        await until_redis_carries_work(client, first)
        url = f"redis://127.0.0.1:{second.port}"
        report = await asyncio.to_thread(dw_in, space, "doctor", DW_REDIS_URL=url)
        assert "The primary has no replica" in report.out

        slot = first.ask("CLUSTER", "KEYSLOT", space.namespace)
        second.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", ids[first])
        first.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", ids[second])
        moving = first.ask("CLUSTER", "GETKEYSINSLOT", slot, 100)
        first.ask("MIGRATE", "127.0.0.1", second.port, "", 0, 30_000, "KEYS", *moving)
        for node in (second, first):
            node.ask("CLUSTER", "SETSLOT", slot, "NODE", ids[second])
        await until_redis_carries_work(client, second)

        await until(third.is_replicating)
        second.process.kill()  # The only node that the client's URL names.
        third.ask("CLUSTER", "FAILOVER", "TAKEOVER")
        await until_redis_carries_work(client, third)
        await until(lambda: len(list(third.client.scan_iter(_type="stream"))) == 6)
    settings = Client(**space.options | {"redis_url": f"redis://127.0.0.1:{first.port}"}).settings
    assert await delete_streams(RedisServer(settings)) == 6


async def test_a_demoted_primary_is_named_as_the_cause_and_used_once_promoted(space, start_node):
    node, other = await start_node(SERVER), await start_node(SERVER)
    url = f"redis://127.0.0.1:{node.port}?protocol=3&decode_responses=True"
    async with (
        space.worker(Echo, Greet, greet, redis_url=url),
        Client(**space.options | {"redis_url": url}) as client,
    ):
        await until_redis_carries_work(client, node)
        node.ask("REPLICAOF", "127.0.0.1", other.port)
        await until(node.is_replicating)
        async with Client(**space.options | {"redis_url": url}) as late:
            run = await late.start(Echo)
            with pytest.raises(UnavailableError, match="not the primary"):
                await run.query(Echo.repeat, "x", 1)
        node.ask("REPLICAOF", "NO", "ONE")
        await until_redis_carries_work(client, node)


async def test_queues_are_read_singly_where_one_command_cannot_span_shards(
    space, start_node, keeper
):
    # Over a socket file a cluster is not detected, so it refuses what a sharding proxy refuses.
    path = keeper.scratch / "socket"
    node = await start_node(
        [*SERVER, "cluster-enabled yes", f"cluster-port {free_port()}", f"unixsocket {path}"]
    )
    node.ask("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    await until(lambda: b"cluster_state:ok" in node.ask("CLUSTER", "INFO"))
    url = f"unix://{path}"
    async with (
        space.worker(Echo, Greet, greet, queues=["default", "b"], redis_url=url),
        Client(**space.options | {"redis_url": url}) as client,
    ):
        await until_redis_carries_work(client, node)
