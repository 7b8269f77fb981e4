"""Servers as they are set up in production, on loopback ports, and programs of chosen versions."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import asyncpg
import redis

from driftway.devserver import ServerUrls, fetch_main
from driftway.devserver.account import postgres_account
from driftway.devserver.keeper import Keeper
from driftway.devserver.paths import cache_folder, make_scratch_folder
from tests.space import until

PASSWORD = "s3cr3t/with:odd@signs#%"
LOGIN = f"app:{quote(PASSWORD, safe='')}"


def fetched(spec):
    """The `bin` folder of a conda-forge package, which is fetched once."""
    # In a subfolder, so that the local servers do not pick these binaries for themselves.
    prefix = cache_folder(postgres_account()) / "deployments" / spec.replace("=", "-")
    prefix = prefix.with_name(prefix.name.replace(".", "_"))
    prefix.parent.mkdir(mode=0o755, exist_ok=True)
    command = [sys.executable, "-P", fetch_main.__file__, spec, prefix, prefix / ".complete"]
    subprocess.run(command, check=True, umask=0o022)
    return prefix / "bin"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Site:
    """A private folder for the user that runs Postgres, and processes that end with the test."""

    def __init__(self, keeper, account):
        self.keeper = keeper
        self.account = account
        self.folder = keeper.scratch / "site"
        account.make_private_folder(self.folder)

    def write(self, name, text):
        file = self.folder / name
        file.touch(mode=0o600)
        file.write_text(text)
        shutil.chown(file, self.account.uid or os.geteuid())
        return str(file)

    def certificate(self, name):
        """A new self-signed certificate for 127.0.0.1, and its key."""
        files = self.write(f"{name}.crt", ""), self.write(f"{name}.key", "")
        words = (
            f"openssl req -x509 -nodes -days 2 -subj /CN={name} "
            "-newkey ec -pkeyopt ec_paramgen_curve:P-256 "
            "-addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign"
        ).split()
        command = [*words, "-out", files[0], "-keyout", files[1]]
        subprocess.run(command, check=True, capture_output=True)
        return files

    async def secure(self, servers):
        """Make both servers accept only an unprivileged role, over TLS and with a password."""
        certificate, key = self.certificate("server")
        admin = await asyncpg.connect(servers.database_url)
        await admin.execute(f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'")
        await admin.execute("GRANT CREATE ON DATABASE postgres TO app")
        await admin.close()
        self.database_port, redis_port = free_port(), free_port()
        servers.postgres.settings = {
            "listen_addresses": "127.0.0.1",
            "port": str(self.database_port),
            "ssl": "on",
            "ssl_cert_file": certificate,
            "ssl_key_file": key,
            "hba_file": self.write("hba", "hostssl all app 127.0.0.1/32 scram-sha-256\n"),
        }
        servers.redis.settings = {
            "bind": "127.0.0.1",
            "tls-port": str(redis_port),
            "tls-cert-file": certificate,
            "tls-key-file": key,
            "tls-auth-clients": "no",
        }
        for server in (servers.postgres, servers.redis):
            await asyncio.to_thread(server.stop)
            await asyncio.to_thread(server.start)
        with redis.Redis.from_url(servers.redis_url) as admin:
            rights = ("~test_*", "&test_*", "+@all", "-@dangerous")
            admin.execute_command("ACL", "SETUSER", "app", "on", f">{PASSWORD}", *rights)
            admin.execute_command("ACL", "SETUSER", "default", "off")
        return ServerUrls(
            f"postgresql://{LOGIN}@127.0.0.1:{self.database_port}/postgres"
            f"?sslmode=verify-full&sslrootcert={certificate}",
            f"rediss://{LOGIN}@127.0.0.1:{redis_port}/0?ssl_ca_certs={certificate}",
        )

    async def pgbouncer(self):
        """Put PgBouncer in transaction mode in front, with fewer connections than callers."""
        program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        assert program, "PgBouncer is not installed. On Debian: apt-get install pgbouncer"
        port, log = free_port(), self.keeper.scratch / "pgbouncer.log"
        users = self.write("users", f'"app" "{PASSWORD}"\n')
        lines = [
            "[databases]",
            f"postgres = host=127.0.0.1 port={self.database_port}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {port}",
            "unix_socket_dir =",
            "auth_type = scram-sha-256",
            f"auth_file = {users}",
            "server_tls_sslmode = require",
            "pool_mode = transaction",
            "default_pool_size = 4",
            "server_round_robin = 1",
        ]
        child = self.keeper.spawn(
            [Path(program), self.write("pgbouncer.ini", "\n".join(lines) + "\n")],
            log=log,
            account=self.account,
            stop_signal=signal.SIGKILL,
        )
        await until(lambda: child.status() is not None or "process up" in log.read_text())
        assert child.status() is None, child.failure_reason()
        return f"postgresql://{LOGIN}@127.0.0.1:{port}/postgres?sslmode=disable"


@contextmanager
def new_site():
    account = postgres_account()
    keeper = Keeper(make_scratch_folder(account))
    try:
        yield Site(keeper, account)
    finally:
        keeper.close()
