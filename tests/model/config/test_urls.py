"""URLs as providers and other libraries write them. They are only parsed."""

import ssl
from urllib.parse import parse_qsl, urlsplit

import pytest

from driftway.model.config.postgres_url import parse_postgres_url
from driftway.model.config.settings import load_settings
from driftway.model.errors import UsageError

POSTGRES, REDIS = "postgresql://app:hunter2@db/shop", "redis://:hunter2@cache/0"
SYSTEM = {"sslmode": "verify-full", "sslrootcert": __file__}


@pytest.fixture(autouse=True)
def _plain_machine(monkeypatch, tmp_path):
    for name in ("PGSSLMODE", "PGSSLROOTCERT", "PGHOST", "PGPORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, __file__)


@pytest.mark.parametrize(
    ("query", "sent"),
    [
        ("pgbouncer=true&connection_limit=1&keepalives_idle=5&gssencmode=disable", {}),
        ("sslMode=Require&channel_binding=prefer", {"sslmode": "require"}),
        ("ssl=require", {"sslmode": "require"}),
        ("sslmode=no-verify", {"sslmode": "require"}),
        ("ssl=false", {"sslmode": "disable"}),
        ("ssl=true", SYSTEM),
        ("sslmode=verify-full", SYSTEM),
        ("sslmode=require&sslrootcert=system", SYSTEM),
        ("sslmode=require&channel_binding=require", SYSTEM),
        ("sslrootcert=/dev/null", {"sslmode": "verify-ca", "sslrootcert": "/dev/null"}),
        ("options=endpoint%3Dep-1", {"options": "endpoint=ep-1"}),
        ("application_name=shop", {"application_name": "shop"}),
    ],
)
def test_postgres_options_are_translated(query, sent):
    [host] = parse_postgres_url(f"{POSTGRES}?{query}").hosts
    assert dict(parse_qsl(urlsplit(host.url).query)) == {"application_name": "driftway"} | sent


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app@a:1,b:2/shop",
        "postgresql://app@/shop?host=a,b&port=1,2",
        "postgresql://app@/shop?host=a:1&host=b:2",
    ],
)
def test_each_way_to_list_hosts_asks_for_the_primary(url):
    parsed = parse_postgres_url(url)
    assert [host.name for host in parsed.hosts] == ["a:1", "b:2"] and parsed.primary_only


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("redis+tls://cache", "rediss://cache"),
        ("Redis+SSL://cache", "rediss://cache"),
        ("redis://cache?ssl=True&abortConnect=False", "rediss://cache"),
        ("rediss://cache?ssl_cert_reqs=CERT_REQUIRED", "rediss://cache?ssl_cert_reqs=required"),
        ("redis://cache/1?decode_responses=True&protocol=3&socket_timeout=1", "redis://cache/1"),
        ("redis+socket:///run/redis.sock?db=2", "unix:///run/redis.sock?db=2"),
    ],
)
def test_redis_urls_are_translated(typed, read):
    assert load_settings(database_url=POSTGRES, redis_url=typed).redis_url == read


@pytest.mark.parametrize(
    "url",
    [
        f"{POSTGRES}?schema=public",
        f"{POSTGRES}?connect_timeout=hunter2",
        f"{POSTGRES}?sslmode=hunter2",
        f"{POSTGRES}?sslaccept=strict",
        f"{POSTGRES}?gssencmode=require",
        f"{POSTGRES}?requiressl=1",
        f"{POSTGRES}?target_session_attrs=standby",
        f"{POSTGRES}?ssl=true&sslmode=prefer",
        f"{POSTGRES}?channel_binding=require&sslmode=disable",
        f"{POSTGRES}?sslrootcert=/dev/null&sslmode=prefer",
        f"{POSTGRES}?sslrootcert=/no/such/file",
        f"{REDIS}?ssl_cert_reqs=required",
        f"{REDIS}?tls=hunter2",
        f"{REDIS}?sslmode=require",
        "rediss://cache?ssl=false",
        "rediss://cache?ssl_ca_certs=/no/such/file",
    ],
)
def test_an_option_that_cannot_work_is_refused_by_name(url):
    name = "database_url" if url.startswith("postgres") else "redis_url"
    with pytest.raises(UsageError) as refusal:
        load_settings(**{"database_url": POSTGRES, "redis_url": REDIS, name: url})
    assert repr(parse_qsl(urlsplit(url).query)[0][0]) in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_a_scheme_that_asks_for_tls_is_never_read_as_a_driver():
    with pytest.raises(UsageError, match="starts with postgresql://"):
        load_settings(database_url="postgresql+ssl://db/shop", redis_url=REDIS)
