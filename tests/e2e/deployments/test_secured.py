"""TLS, passwords and plain roles, on the servers that the other tests use."""

import re

import pytest

from driftway.client import Client, UnavailableError
from driftway.devserver import LocalServers
from tests.e2e.deployments.setups import LOGIN
from tests.e2e.deployments.workload import serve_workload
from tests.space import Space


@pytest.fixture
async def secured(site):
    with LocalServers() as servers:
        yield await site.secure(servers)


@pytest.mark.long
async def test_a_workload_runs_over_tls_with_passwords_and_no_superuser(secured, tmp_path):
    await serve_workload(secured, tmp_path)
    standing = "SELECT rolsuper, ssl FROM pg_roles, pg_stat_ssl"
    mine = " WHERE rolname = current_user AND pid = pg_backend_pid()"
    assert await Space(secured, tmp_path).sql(standing + mine) == [(False, True)]


async def test_a_wrong_password_or_certificate_is_named_and_not_shown(site, secured, tmp_path):
    space = Space(secured, tmp_path)
    await space.migrate()
    async with space.client() as client:
        await client.start("Anything", id="open")
    stranger, _ = site.certificate("stranger")
    for server in ("database_url", "redis_url"):
        url = space.options[server]
        for wrong, cause in (
            (url.replace(LOGIN, "app:n0t-the-one"), "password"),
            (re.sub(r"[^=]+\.crt", stranger, url), "certificate verify failed"),
        ):
            async with Client(**space.options | {server: wrong}) as client:
                with pytest.raises(UnavailableError, match=cause) as raised:
                    await client.run("open").query("anything")
            assert "n0t-the-one" not in str(raised.value) and "s3cr3t" not in str(raised.value)
