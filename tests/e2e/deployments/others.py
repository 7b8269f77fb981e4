"""Deployments that need other programs. The default suite skips this file by its name."""

import os
import subprocess

import asyncpg
import pytest
import redis

from driftway.devserver import LocalServers, ServerUrls
from tests.e2e.deployments.setups import fetched
from tests.e2e.deployments.workload import serve_workload
from tests.e2e.faults.fleet import ROOT
from tests.space import Space

pytestmark = pytest.mark.timeout(1800)  # The first run fetches, and may compile.


@pytest.mark.parametrize(
    ("postgres", "redis_spec"), [(15, "redis-server=7"), (18, "valkey-server=9")]
)
async def test_the_oldest_and_the_newest_servers(postgres, redis_spec, site, tmp_path, monkeypatch):
    for spec in (f"postgresql={postgres}", redis_spec):
        monkeypatch.setenv("PATH", str(fetched(spec)), prepend=os.pathsep)
    with LocalServers() as servers:
        [(version,)] = await Space(servers, tmp_path).sql("SHOW server_version")
        with redis.Redis.from_url(servers.redis_url) as server:
            about = server.info("server")
        name, _, major = redis_spec.partition("-server=")
        print(f"Postgres {version}, {name} {about[f'{name}_version']}")
        assert version.startswith(f"{postgres}.") and about[f"{name}_version"].startswith(major)
        await serve_workload(await site.secure(servers), tmp_path)


async def test_pgbouncer_in_transaction_mode(site, tmp_path):
    with LocalServers() as servers:
        direct = await site.secure(servers)
        admin = await asyncpg.connect(direct.database_url)
        await admin.execute("ALTER ROLE app SET default_transaction_isolation = serializable")
        await admin.execute("ALTER ROLE app SET statement_timeout = '1s'")
        await admin.close()
        pooled = ServerUrls(await site.pgbouncer(), direct.redis_url)
        await serve_workload(pooled, tmp_path)
        level = "SELECT current_setting('transaction_isolation'), pg_sleep($1)"
        assert await Space(pooled, tmp_path).sql(level, 1.2) == [("read committed", None)]
        assert "statement_timeout" in Space(pooled, tmp_path).dw("doctor", "--json").stdout
        neighbour = await asyncpg.connect(pooled.database_url, statement_cache_size=0)
        assert {await neighbour.fetchval(level, 0) for _ in range(8)} == {"serializable"}
        await neighbour.close()


@pytest.mark.parametrize("spec", ["python=3.11", "python=3.14", "python"])
async def test_the_oldest_and_the_newest_python(spec, tmp_path):
    """Driftway is installed as a wheel. Its histories are then replayed on this Python."""
    install = ["sync", "--frozen", "--no-default-groups", "--no-editable", "--quiet"]
    install += ["--reinstall-package", "driftway", "--python", fetched(spec) / "python"]
    place = {"UV_PROJECT_ENVIRONMENT": str(tmp_path / "venv"), "VIRTUAL_ENV": ""}
    subprocess.run([ROOT / "scripts" / "uv", *install], env=os.environ | place, check=True)
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([python, "--version"], check=True)
    with LocalServers() as servers:
        await serve_workload(servers, tmp_path, python)
