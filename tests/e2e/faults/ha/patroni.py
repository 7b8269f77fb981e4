"""Three Postgres nodes under Patroni, with etcd to elect their leader."""

import base64
import os
import secrets
import signal
import time
from contextlib import asynccontextmanager, suppress

import asyncpg
import httpx
import yaml

from driftway.devserver.binaries import Binaries
from tests.e2e.deployments.setups import fetched
from tests.e2e.faults.checker import POSTGRES_SETTINGS
from tests.e2e.faults.ha.machine import (
    HOST,
    RECOVERY_SECONDS,
    Machine,
    eventually,
    free_port,
    patroni_python,
)

LEADER_TTL = 20
"""The shortest that Patroni allows."""

_SCOPE = "faults"
_LEADER_KEY = base64.b64encode(f"/service/{_SCOPE}/leader".encode()).decode()
_REPLICAS = """
SELECT pid, application_name, sync_state, flush_lsn FROM pg_stat_replication
WHERE state = 'streaming' AND application_name LIKE 'postgres-%'
"""
_UNREACHABLE = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError)


class _Node(Machine):
    def __init__(self, site, logs, name, etcd_port, password, synchronous):
        self.port, self.api = free_port(), f"{HOST}:{free_port()}"
        self.data = site.folder / name
        address = f"{HOST}:{self.port}"
        config = {
            "scope": _SCOPE,
            "name": name,
            "restapi": {
                "listen": self.api,
                "connect_address": self.api,
                "authentication": {"username": "postgres", "password": password},
            },
            "etcd3": {"host": f"{HOST}:{etcd_port}"},
            "watchdog": {"mode": "off"},
            "bootstrap": {
                "initdb": ["data-checksums", "no-sync", {"encoding": "UTF8"}, {"locale": "C"}],
                "dcs": {
                    "ttl": LEADER_TTL,
                    "loop_wait": 1,
                    "retry_timeout": 9,
                    "synchronous_mode": synchronous,
                    "synchronous_mode_strict": synchronous,
                    "maximum_lag_on_failover": 2**40,  # The faults make the replicas lag.
                    "postgresql": {
                        "use_pg_rewind": True,
                        "parameters": POSTGRES_SETTINGS
                        | {"max_connections": 150, "wal_keep_size": "512MB"},
                    },
                },
            },
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "data_dir": str(self.data),
                "bin_dir": str(Binaries(site.keeper, None).postgres(site.account, None)),
                "pgpass": f"{self.data}.pgpass",
                "authentication": {
                    "superuser": {"username": "postgres", "password": password},
                    "replication": {"username": "replicator", "password": password},
                },
                "pg_hba": [
                    f"host {database} all {HOST}/32 scram-sha-256"
                    for database in ("all", "replication")
                ],
                "basebackup": [{"checkpoint": "fast"}, "no-sync"],
                "remove_data_directory_on_rewind_failure": True,
                "parameters": {
                    "unix_socket_directories": "",
                    "dynamic_shared_memory_type": "mmap",  # A kill leaves nothing in /dev/shm.
                    "wal_retrieve_retry_interval": "500ms",
                },
            },
        }
        file = site.write(f"{name}.yml", yaml.safe_dump(config))
        command = [patroni_python(), "-I", "-m", "patroni", file]
        super().__init__(site, logs, name, command, site.account, {"HOME": str(site.folder)})


class Patroni:
    """Starts the nodes, says which one leads, and asks for a new leader. `Failovers` calls it."""

    name = "postgres"

    def __init__(self, site, logs, http, synchronous):
        self.loses_writes = not synchronous
        self._http = http
        self._password = secrets.token_hex(12)
        port, peer = free_port(), f"http://{HOST}:{free_port()}"
        self._etcd_url = f"http://{HOST}:{port}"
        command = [fetched("etcd") / "etcd", f"--data-dir={site.folder / 'etcd'}"]
        command += [f"--{kind}-client-urls={self._etcd_url}" for kind in ("listen", "advertise")]
        command += [f"--{kind}-peer-urls={peer}" for kind in ("listen", "initial-advertise")]
        command += [f"--initial-cluster=default={peer}"]
        self._etcd = Machine(site, logs, "etcd", command, site.account)
        self._nodes = {
            name: _Node(site, logs, name, port, self._password, synchronous)
            for name in ("postgres-1", "postgres-2", "postgres-3")
        }
        self.url = self._url_of(*self._nodes.values())

    def _url_of(self, *nodes):
        hosts = ",".join(f"{HOST}:{node.port}" for node in nodes)
        return f"postgresql://postgres:{self._password}@{hosts}/postgres?sslmode=disable"

    async def start(self):
        for machine in (self._etcd, *self._nodes.values()):
            machine.start()
        await self.healthy_leader()

    async def _ask_etcd(self, path, **request):
        reply = await self._http.post(f"{self._etcd_url}/v3/{path}", json=request)
        return reply.raise_for_status().json()

    async def _leader_key(self):
        with suppress(httpx.HTTPError):
            return (await self._ask_etcd("kv/range", key=_LEADER_KEY)).get("kvs", [None])[0]
        return None

    async def _leader(self):
        if key := await self._leader_key():
            node = self._nodes[base64.b64decode(key["value"]).decode()]
            # Postgres removes this file just before it starts to accept writes.
            if not (node.data / "standby.signal").exists():
                return node
        return None

    async def successor(self, old):
        """Return the node that has been promoted in place of `old`, if there is one yet."""
        leader = await self._leader()
        return None if leader is old else leader

    @asynccontextmanager
    async def _connection(self, node):
        connection = await asyncpg.connect(self._url_of(node), timeout=10)
        try:
            yield connection
        finally:
            connection.terminate()

    async def healthy_leader(self):
        """Wait until both other nodes stream from the leader, and Patroni could promote one."""

        async def check():
            for machine in (self._etcd, *self._nodes.values()):
                machine.require_running()
            if (leader := await self._leader()) is None:
                return None
            with suppress(httpx.HTTPError, *_UNREACHABLE):
                members = await self._members(leader)
                if [member["state"] for member in members].count("streaming") < 2:
                    return None
                if self._candidates(members):
                    async with self._connection(leader) as connection:
                        return len(await connection.fetch(_REPLICAS)) == 2 and leader
            return None

        return await eventually(check, "Patroni to have a leader and two replicas", 0.5)

    async def _members(self, leader):
        reply = await self._http.get(f"http://{leader.api}/cluster")
        return reply.raise_for_status().json()["members"]

    def _candidates(self, members):
        role = "replica" if self.loses_writes else "sync_standby"
        return [member["name"] for member in members if member["role"] == role]

    async def stop_replication(self, leader):
        """Freeze the leader's WAL senders. Return a time up to which the replicas have it all."""
        async with self._connection(leader) as connection:
            replicated_at = time.time()
            position = await connection.fetchval("SELECT pg_current_wal_flush_lsn()")

            async def caught_up():
                replicas = await connection.fetch(_REPLICAS)
                return all((row["flush_lsn"] or 0) >= position for row in replicas) and replicas

            for replica in await eventually(caught_up, "the replicas to catch up", 0.02):
                os.kill(replica["pid"], signal.SIGSTOP)
        return replicated_at

    async def expire_leader(self):
        """End the leader's lease in etcd now, as would happen by itself after `LEADER_TTL`."""
        if key := await self._leader_key():
            await self._ask_etcd("kv/lease/revoke", ID=key["lease"])

    async def switch(self, leader):
        async def accepted():
            if await self.successor(leader):
                return True
            candidates = self._candidates(await self._members(leader))
            reply = await self._http.post(
                f"http://{leader.api}/switchover",
                json={"leader": leader.name, "candidate": min(candidates, default=None)},
                auth=("postgres", self._password),
                timeout=RECOVERY_SECONDS,
            )
            return reply.is_success

        await eventually(accepted, "Patroni to accept a switchover", 1)

    async def demoted(self, node):
        """Wait until a former leader, which may not know it yet, has stopped accepting writes."""

        async def check():
            with suppress(*_UNREACHABLE):
                async with self._connection(node) as connection:
                    return await connection.fetchval("SELECT pg_is_in_recovery()")
            return not (node.data / "postmaster.pid").exists()

        await eventually(check, f"{node.name} to be demoted")
