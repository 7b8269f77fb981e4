import os
from datetime import timedelta
from urllib.parse import unquote, urlsplit

import pytest
from rich.pretty import pretty_repr

from driftway.model.config.settings import DEV_FILE, address_of, advertise_dev, load_settings
from driftway.model.errors import UsageError

DATABASE, REDIS = "postgresql://app:hunter2@db:5432/shop", "redis://:hunter2@cache/0"
TTL = "DW_V2_COMPATIBILITY_HEARTBEAT_TTL"
CLEAN = {
    "DW_DATABASE_URL": DATABASE,
    "DW_REDIS_URL": REDIS,
    "DW_NAMESPACE": "shop",
    "DW_V2_CURRENT_COMPATIBILITY": "Build-B",
    "DW_V2_SUPPORTED_COMPATIBILITIES": "a,b",
    TTL: "10",
}


@pytest.fixture(autouse=True)
def load(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("DW_")]:
        monkeypatch.delenv(name)

    def load(**variables):
        for name, value in (CLEAN | variables).items():
            monkeypatch.setenv(name, value)
        return load_settings()

    return load


def test_every_variable_is_read(load):
    got = load()
    assert (got.database_url, got.redis_url, got.namespace) == (DATABASE, REDIS, "shop")
    assert (got.compatibility, got.supported, got.heartbeat_ttl) == ("Build-B", ("a", "b"), 10)


@pytest.mark.parametrize("typed", [" {} ", "{}\r\n", "\ufeff{}", '"{}"', "'{}'\r"], ids=ascii)
def test_what_editors_and_env_files_add_makes_no_difference(load, typed):
    assert load(**{name: typed.format(value) for name, value in CLEAN.items()}) == load()


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("DW_NAMESPACE", "Shop"),
        ("DW_DATABASE_URL", DATABASE.replace("postgresql", "PostgreSQL+asyncpg")),
        ("DW_REDIS_URL", REDIS.replace("redis", "valkey")),
        *(("DW_V2_SUPPORTED_COMPATIBILITIES", typed) for typed in ("a, b,", '"a", "b"', "a,b,a")),
        *((TTL, typed) for typed in ("10.0", "10s", "10 Seconds")),
    ],
)
def test_other_spellings_mean_the_same(load, name, typed):
    assert load(**{name: typed}) == load()


@pytest.mark.parametrize("empty", ["", " ", '""'])
def test_an_empty_variable_is_unset(load, empty):
    got = load(**dict.fromkeys(list(CLEAN)[2:], empty))
    assert (got.namespace, got.compatibility) == ("driftway", None)
    assert (got.supported, got.heartbeat_ttl) == ((), 30)


@pytest.mark.parametrize("keywords", [{"compatibility": 2}, {"supported": [1]}, {"redis_url": 1}])
def test_a_keyword_that_is_not_text_is_refused(load, keywords):
    load()
    with pytest.raises(UsageError, match="is int, not text"):
        load_settings(**keywords)


def test_keywords_override_variables(load):
    load()
    got = load_settings(
        namespace="x", compatibility="", supported=["*"], heartbeat_ttl=timedelta(minutes=1)
    )
    assert (got.namespace, got.compatibility) == ("x", None)
    assert (got.supported, got.heartbeat_ttl) == (("*",), 60)


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("DW_DATABASE_URL", "postgres://a:p%2Fq@one:5432,[::1]:5433/db?sslmode=require"),
        ("DW_DATABASE_URL", "postgresql://postgres@/postgres?host=/tmp/a%20b&port=5432"),
        ("DW_DATABASE_URL", "postgresql://%2Fvar%2Frun/db"),
        ("DW_DATABASE_URL", "postgresql://db:5432/db?user=me@corp"),
        ("DW_DATABASE_URL", "postgresql://"),
        ("DW_REDIS_URL", "unix:///home/me@corp/redis.sock?db=1"),
        ("DW_REDIS_URL", "rediss://default:a+b=@my_cache.internal:6380"),
    ],
)
def test_a_good_url_is_left_alone(load, name, url):
    assert getattr(load(**{name: url}), name[3:].lower()) == url


@pytest.mark.parametrize("password", ["p@ss", "p[a]ss", "p ss", "pä:ss"])
def test_a_password_that_can_be_read_only_one_way_need_not_be_escaped(load, password):
    url = load(DW_DATABASE_URL=f"postgresql://app:{password}@db/shop").database_url
    assert (unquote(urlsplit(url).password), url.count("@")) == (password, 1)


@pytest.mark.parametrize(
    ("name", "typed", "said"),
    [
        ("DW_DATABASE_URL", "", "DW_DATABASE_URL is not set"),
        ("DW_DATABASE_URL", REDIS, "starts with postgresql://"),
        ("DW_DATABASE_URL", "host=db password=hunter2", "starts with postgresql://"),
        ("DW_DATABASE_URL", f"{DATABASE}\n{REDIS}", "on one line"),
        ("DW_DATABASE_URL", "postgresql://app:hunter2", "host or port"),
        ("DW_DATABASE_URL", "postgresql://app:hunter2@db:99999", "host or port"),
        *(
            ("DW_REDIS_URL", f"redis://app:{password}@cache", "'/' as %2F")
            for password in ("hunter2/x", "hunter2#x", "hunter2?x", "1/hunter2", "1?hunter2")
        ),
        ("DW_NAMESPACE", DATABASE, "DW_NAMESPACE"),
        ("DW_NAMESPACE", "pg_shop", "not starting with 'pg_'"),
        ("DW_NAMESPACE", "a" * 64, "up to 63"),
        ("DW_V2_CURRENT_COMPATIBILITY", "*", "marker"),
        ("DW_V2_SUPPORTED_COMPATIBILITIES", "a b", "white space"),
        *((TTL, typed, TTL) for typed in ("5m", "1,5", "nan", "0", "-3", "0.5", REDIS)),
    ],
)
def test_bad_input_is_refused_with_the_cause_and_without_the_password(load, name, typed, said):
    with pytest.raises(UsageError, match=said) as caught:
        load(**{name: typed})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("show", [repr, str, pretty_repr])
def test_printed_settings_have_no_password(load, show):
    assert "shop" in show(load())
    assert "hunter2" not in show(load())


@pytest.mark.parametrize(
    ("url", "address"),
    [
        (DATABASE, "db:5432/shop"),
        ("redis://cache?password=hunter2", "cache"),
        ("redis://cache?password=a@hunter2", "the configured address"),
        ("postgresql://app@/db?host=/run/pg&password=hunter2", "/run/pg"),
    ],
)
def test_an_address_has_no_password(url, address):
    assert address_of(url) == address


def test_dev_servers_are_found_only_while_they_run():
    with advertise_dev(DATABASE, REDIS):
        assert load_settings().redis_url == REDIS
        assert DEV_FILE.stat().st_mode & 0o077 == 0
        with pytest.raises(UsageError, match="DW_REDIS_URL is not set"):
            load_settings(database_url="postgresql://elsewhere")
    with pytest.raises(UsageError, match="No servers are configured"):
        load_settings()
