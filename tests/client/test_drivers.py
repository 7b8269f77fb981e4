"""`connection=` keeps the same promises through every library that it accepts."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import asyncpg
import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from driftway.client import AlreadyStartedError, RunNotFoundError, SyncClient, UsageError
from driftway.model.envelopes import SealedError
from driftway.workflow import Workflow, signal, wait_condition

AWKWARD = "a \"b\" \\ 'c' %s %(d)s $1 {e,NULL} :f é😀"


class Basket(Workflow):
    def __init__(self) -> None:
        self.items: list[str] = []

    @signal
    def add(self, item: str) -> None:
        self.items.append(item)

    async def handle(self, first: str = "") -> list[str]:
        await wait_condition(lambda: bool(self.items))
        return [first, *self.items]


def engine_url(url, driver):
    parsed = sqlalchemy.make_url(url).set(drivername=f"postgresql+{driver}")
    return parsed.difference_update_query(["sslmode"])  # SQLAlchemy cannot pass it to asyncpg.


async def settled(value):
    return await value if asyncio.iscoroutine(value) else value


@asynccontextmanager
async def connect(kind, url):
    """Yield a connection, a function that runs SQL on it, and its commit and rollback."""
    library, _, driver = kind.partition("+")
    engine = None
    if library == "asyncpg":
        own = await asyncpg.connect(url)
        await own.set_type_codec(
            "json", encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
        )
        await own.execute("BEGIN")
        commit, rollback = (partial(own.execute, f"{end}; BEGIN") for end in ("COMMIT", "ROLLBACK"))
        yield SimpleNamespace(own=own, sql=own.execute, commit=commit, rollback=rollback)
        await own.close()
        return
    if library == "psycopg":
        own = psycopg.connect(url, row_factory=dict_row, cursor_factory=psycopg.RawCursor)
    elif library == "async-psycopg":
        own = await psycopg.AsyncConnection.connect(url, row_factory=dict_row)
    elif library.startswith("async"):
        engine = create_async_engine(engine_url(url, driver))
        own = AsyncSession(engine) if library == "async-session" else await engine.connect()
    else:
        engine = sqlalchemy.create_engine(engine_url(url, driver))
        own = (
            orm.scoped_session(orm.sessionmaker(engine))
            if library == "session"
            else engine.connect()
        )
    wrap = str if engine is None else sqlalchemy.text
    try:
        yield SimpleNamespace(
            own=own,
            sql=lambda text: own.execute(wrap(text)),
            commit=own.commit,
            rollback=own.rollback,
        )
    finally:
        await settled(own.close())
        if engine is not None:
            await settled(engine.dispose())


KINDS = [
    "asyncpg",
    "psycopg",
    "async-psycopg",
    "session+psycopg",
    "connection+psycopg2",
    "async-session+asyncpg",
    "async-connection+psycopg",
]


async def check_driver(kind, mine, client, outside):
    start = partial(client.start, Basket, AWKWARD, connection=mine.own)
    await settled(start(id=f"{kind} rolled back"))
    await settled(mine.rollback())

    await settled(mine.sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
    await settled(mine.sql("SELECT 1"))
    await (await outside.start(Basket, id=f"{kind} newer")).terminate()
    with pytest.raises(AlreadyStartedError):
        await settled(start(id=f"{kind} newer"))
    with pytest.raises(RunNotFoundError):
        await settled(client.run("missing").signal(Basket.add, "x", connection=mine.own))
    await settled(mine.sql("SAVEPOINT own"))
    await settled(start(id=f"{kind} undone"))
    await settled(mine.sql("ROLLBACK TO own"))
    run = await settled(start(id=f"{kind} {AWKWARD}", timeout=600.5, attributes={"kind": kind}))
    await settled(run.signal(Basket.add, AWKWARD, connection=mine.own))
    both = partial(client.signal_with_start, signal=Basket.add, signal_args=["NULL"])
    await settled(both(Basket, id=f"{kind} both", connection=mine.own))
    assert await outside.list(attributes={"kind": kind}) == []
    await settled(mine.commit())

    assert await outside.run(run.id).result(20) == [AWKWARD, AWKWARD]
    assert await outside.run(f"{kind} both").result(20) == ["", "NULL"]
    assert [found.id for found in await outside.list(attributes={"kind": kind})] == [run.id]


async def test_a_run_exists_only_if_the_transaction_commits(space, client):
    async with space.worker(Basket):
        with SyncClient(**space.options) as blocking:
            for kind in KINDS:
                async with connect(kind, space.servers.database_url) as mine:
                    used = client if kind.startswith("async") else blocking
                    await check_driver(kind, mine, used, client)
    ids = {f"{kind} {name}" for kind in KINDS for name in ("newer", "both", AWKWARD)}
    assert {run.id for run in await client.list()} == ids


async def test_a_namespace_that_requires_a_codec_refuses_plaintext(space, client):
    await client.admin.set_plaintext_policy("refuse")
    async with connect("async-session+psycopg", space.servers.database_url) as mine:
        with pytest.raises(SealedError):
            await client.start(Basket, "secret", connection=mine.own)
        await mine.sql("SELECT 1")


async def test_an_unsuitable_connection_is_refused_with_the_cure(space, client):
    url = space.servers.database_url
    engine = sqlalchemy.create_engine(engine_url(url, "psycopg"), isolation_level="AUTOCOMMIT")
    with SyncClient(**space.options) as blocking, psycopg.connect(url, autocommit=True) as own:

        def refused(connection, cure):
            with pytest.raises(UsageError, match=cure):
                blocking.start(Basket, connection=connection)

        refused(own, r"with connection.transaction\(\)")
        with own.transaction(), own.pipeline():
            refused(own, "pipeline")
        with own.transaction():
            own.execute("SET TRANSACTION READ ONLY")
            refused(own, "read-only")
            with pytest.raises(UsageError, match="Pass it to a SyncClient"):
                await client.start(Basket, connection=own)
        refused(engine, r"begin\(\)")
        refused(orm.Session(), "bind_arguments")
        for each, cure in (
            (engine, "AUTOCOMMIT"),
            (sqlalchemy.create_engine("sqlite://"), "sqlite"),
        ):
            with orm.Session(each) as session:
                refused(session, cure)
            each.dispose()
    assert await client.list() == []


@pytest.mark.long
async def test_another_database_is_refused_even_if_it_has_the_namespace(own_space):
    await own_space.migrate()
    url = own_space.servers.database_url
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE DATABASE copy")
    copy = sqlalchemy.make_url(url).set(database="copy").render_as_string(hide_password=False)
    with SyncClient(**own_space.options) as client, psycopg.connect(copy) as own:
        with pytest.raises(UsageError, match="cannot use the namespace"):
            client.start(Basket, connection=own)
        with SyncClient(**own_space.options | {"database_url": copy}) as other:
            other.admin.migrate()
            with pytest.raises(UsageError, match="another database"):
                client.start(Basket, connection=own)
            own.commit()
            assert other.list() == client.list() == []


async def test_statements_run_on_the_callers_thread(space, client):
    engine = sqlalchemy.create_engine(engine_url(space.servers.database_url, "psycopg"))
    threads = set()
    sqlalchemy.event.listen(
        engine, "before_cursor_execute", lambda *_: threads.add(threading.current_thread())
    )
    with SyncClient(**space.options) as blocking, engine.begin() as own:
        blocking.start(Basket, connection=own)
    engine.dispose()
    assert threads == {threading.current_thread()}
