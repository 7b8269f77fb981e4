"""Replicated Redis: a primary and two replicas under Sentinel, or a cluster of three shards."""

import asyncio
from contextlib import suppress

import redis.asyncio
from redis import RedisError
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from driftway.devserver.account import Account
from driftway.devserver.binaries import Binaries
from tests.e2e.faults.ha.machine import HOST, Machine, eventually, free_port

_SERVICE = "faults"
_DOWN_AFTER_MS = 1500
_SLOTS = 16384


class _Node(Machine):
    def __init__(self, site, logs, name, lines, *options):
        self.port = free_port()
        folder = site.keeper.scratch / name
        folder.mkdir(mode=0o700)
        # Redis rewrites this file, so that a node that restarts knows its last role.
        config = folder / "redis.conf"
        common = [f"bind {HOST}", f"port {self.port}", f'dir "{folder}"']
        config.write_text("\n".join([*common, *lines, ""]))
        command = [Binaries(site.keeper, None).redis(), config, *options]
        super().__init__(site, logs, name, command, Account())

    async def ask(self, *command):
        """Return the reply, or None if the node refuses or does not answer."""
        with suppress(RedisError):
            async with redis.asyncio.Redis(
                host=HOST,
                port=self.port,
                protocol=2,
                socket_timeout=2,
                decode_responses=True,
                retry=Retry(NoBackoff(), 0),
            ) as server:
                return await server.execute_command(*command)
        return None

    async def replication(self):
        return await self.ask("INFO", "replication") or {}


class _Group:
    """What Sentinel and Cluster share. `Failovers` calls it as it calls `Patroni`."""

    name = "redis"
    loses_writes = False
    """Redis does lose writes, but that excuses nothing, because it holds only hints."""

    _SERVER = ('save ""', "repl-diskless-sync-delay 0", "ignore-warnings ARM64-COW-BUG")

    async def _start(self, nodes):
        for node in nodes:
            node.start()
        for node in nodes:
            await eventually(lambda node=node: node.ask("PING"), f"{node.name} to start")

    async def successor(self, old):
        for node in self._replicas:
            if (await node.replication()).get("role") == "master":
                return node
        return None

    async def healthy_leader(self):
        """Wait until every replica follows a primary, and return the primary with the most keys."""

        async def check():
            for node in self._nodes:
                node.require_running()
            states = {node: await node.replication() for node in self._nodes}
            primaries = [node for node in states if states[node].get("role") == "master"]
            replicas = [node for node in states if states[node].get("master_link_status") == "up"]
            if (len(primaries), len(replicas)) != self._SHAPE:
                return None
            keys = {node: await node.ask("DBSIZE") or 0 for node in primaries}
            leader = max(keys, key=keys.get)
            self._replicas = [one for one in replicas if states[one]["master_port"] == leader.port]
            return self._replicas and await self._agreed(leader) and leader

        return await eventually(check, "every Redis replica to follow a primary", 0.5)


class Sentinel(_Group):
    _SHAPE = (1, 2)

    def __init__(self, site, logs):
        primary = _Node(site, logs, "redis-1", self._SERVER)
        following = [*self._SERVER, f"replicaof {HOST} {primary.port}"]
        self._nodes = [primary, *(_Node(site, logs, f"redis-{n}", following) for n in (2, 3))]
        watching = [
            f"sentinel monitor {_SERVICE} {HOST} {primary.port} 2",
            f"sentinel down-after-milliseconds {_SERVICE} {_DOWN_AFTER_MS}",
            f"sentinel failover-timeout {_SERVICE} 3000",
            f"sentinel parallel-syncs {_SERVICE} 2",
        ]
        self._sentinels = [
            _Node(site, logs, f"sentinel-{n}", watching, "--sentinel") for n in (1, 2, 3)
        ]
        hosts = ",".join(f"{HOST}:{node.port}" for node in self._sentinels)
        self.url = f"redis+sentinel://{hosts}/{_SERVICE}"

    async def start(self):
        await self._start(self._nodes)

        async def replicas_attached():
            return (await self._nodes[0].replication()).get("connected_slaves") == 2

        # A sentinel looks for replicas when it starts, and then only every ten seconds.
        await eventually(replicas_attached, "the Redis replicas to attach")
        await self._start(self._sentinels)
        await self.healthy_leader()

    async def _agreed(self, leader):
        for sentinel in self._sentinels:
            seen = (await sentinel.ask("INFO", "sentinel") or {}).get("master0", {})
            expected = {"status": "ok", "address": f"{HOST}:{leader.port}", "sentinels": 3}
            if not expected.items() <= seen.items():
                return False
        return True

    async def switch(self, leader):
        await eventually(
            lambda: self._sentinels[0].ask("SENTINEL", "FAILOVER", _SERVICE),
            "Sentinel to accept a failover",
        )


class Cluster(_Group):
    _SHAPE = (3, 3)

    def __init__(self, site, logs):
        self._bus_ports = [free_port() for _ in range(6)]
        clustered = [
            *self._SERVER,
            "cluster-enabled yes",
            f"cluster-node-timeout {_DOWN_AFTER_MS}",
            "cluster-replica-validity-factor 0",
            "repl-ping-replica-period 1",
        ]
        self._nodes = [
            _Node(site, logs, f"redis-{n}", [*clustered, f"cluster-port {port}"])
            for n, port in enumerate(self._bus_ports, 1)
        ]
        self.url = f"redis://{HOST}:{self._nodes[0].port}"

    async def start(self):
        await self._start(self._nodes)
        primaries, replicas = self._nodes[:3], self._nodes[3:]
        for n, node in enumerate(primaries):
            await node.ask("CLUSTER", "ADDSLOTSRANGE", _SLOTS * n // 3, _SLOTS * (n + 1) // 3 - 1)
        for node in self._nodes[1:]:
            await node.ask("CLUSTER", "MEET", HOST, self._nodes[0].port, self._bus_ports[0])

        async def pair(primary, replica):
            id = await primary.ask("CLUSTER", "MYID")
            await eventually(lambda: replica.ask("CLUSTER", "REPLICATE", id), "the nodes to meet")

        await asyncio.gather(*map(pair, primaries, replicas))
        await self.healthy_leader()

    async def _agreed(self, leader):
        for node in self._nodes:
            view = await node.ask("CLUSTER", "NODES") or ""
            if "fail" in view or (view.count("master"), view.count("slave")) != self._SHAPE:
                return False
        return True

    async def switch(self, leader):
        async def switched():
            # The replica gives up silently if the election takes over five seconds.
            await self._replicas[0].ask("CLUSTER", "FAILOVER")
            await asyncio.sleep(1)
            return await self.successor(leader)

        await eventually(switched, "the cluster to accept a failover", 2)
