"""Code that the scan cannot see gets a repeatable clock and randomness, or blocks the run."""

import asyncio
import copy
import dataclasses
import importlib
import logging
import os
import pickle
import random
import socket
import sqlite3
import sys
import time
import uuid
import zoneinfo
from datetime import UTC, datetime
from types import BuiltinFunctionType

import pytest
from opentelemetry.sdk.trace import TracerProvider

from driftway.workflow import Workflow, query, side_effect, sleep, uuid4
from tests.replay.driver import START, Run
from tests.replay.support import block_of, work

LIBRARY = """
import asyncio, dataclasses, datetime as dt, functools, os, random, secrets, time, uuid
from datetime import UTC, datetime
from random import uniform
from time import monotonic
import pydantic

class Stamp(pydantic.BaseModel):
    at: datetime = pydantic.Field(default_factory=functools.partial(datetime.now, UTC))
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)
class Letter(pydantic.BaseModel):
    stamp: Stamp
@dataclasses.dataclass
class Row:
    at: float = dataclasses.field(default_factory=time.time)
class Timer:
    clock = time.perf_counter
def default(clock=time.time): return clock()

def clocks():
    return [
        time.time(), monotonic(), time.time_ns() / 1e9, Timer().clock(), default(), Row().at,
        datetime.now().timestamp(), dt.datetime.now(tz=UTC).timestamp(),
        time.mktime(time.localtime()),
        datetime.today().timestamp(), Letter(stamp={}).stamp.at.timestamp(),
    ]
def draws():
    ids = [str(uuid.uuid4()), str(Stamp().id)]
    return [random.random(), uniform(0, 1), random.Random().random(), *ids]
def token(): return secrets.token_hex()
def region(): return os.getenv("REGION")
def pause(): time.sleep(0.001)
def node_id(): return uuid.uuid1()

class Proxy:
    @property
    def __dict__(self): raise RuntimeError("Not connected")
PROXY = Proxy()

LOCK, READY = asyncio.Lock(), asyncio.Event()
def lock(): return LOCK.acquire()
def ready(): return READY.set()
@functools.cache
def limit(): return asyncio.Semaphore(1)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / "site-packages"
    folder.mkdir()
    (folder / "hidden.py").write_text(LIBRARY)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("hidden")
    del sys.modules["hidden"]


class Calls(Workflow):
    async def handle(self, name):
        try:
            sys.modules["hidden"].__dict__[name]()
        except Exception:
            await work("swallowed")


def test_clocks_give_the_turns_time(start, library):
    class Reads(Workflow):
        async def handle(self):
            # Often enough for the interpreter to specialise the lookups.
            first = [at for _ in range(20) for at in library.clocks()]
            await sleep(60)
            return [first, library.clocks()]

    run = start(Reads)
    run.wait(60)
    assert [set(times) for times in run.result] == [{START}, {START + 60}]


def test_draws_repeat_on_replay_and_leave_the_runs_generator_alone(library):
    class Draws(Workflow):
        @query
        def drawn(self):
            library.draws()
            return self.values

        async def handle(self, hidden):
            self.values = [library.draws() + library.draws() if hidden else [], str(uuid4())]
            await work("wait")

    run = Run(Draws).start(True)
    hidden, own = run.query("drawn")
    run.evict()
    assert run.query("drawn") == [hidden, own]
    assert len(set(hidden)) == len(hidden)
    others = Run(Draws).start(False), Run(Draws, run_id="run-2").start(True)
    assert others[0].query("drawn")[1] == own
    assert set(others[1].query("drawn")[0]).isdisjoint(hidden)
    for each in (run, *others):
        each.evict()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("token", "secret random bytes"),
        ("region", "os.environ['REGION']"),
        ("pause", "time.sleep"),
        ("node_id", "uuid.uuid1"),
        ("lock", "asyncio.Lock"),
        ("ready", "asyncio.Event"),
    ],
)
def test_what_cannot_repeat_blocks_at_the_users_line(start, library, name, cause):
    block = block_of(start, Calls, name)
    assert cause in block.message
    assert "patched" not in block.message
    assert "test_libraries.py" in block.location


def test_run_that_would_wait_for_another_runs_semaphore_blocks(library):
    class Limited(Workflow):
        async def handle(self):
            async with library.limit():
                await work("slow")

    class Renamed(Run):
        def turn(self, started):
            return super().turn(type(started)(**_fields(started) | {"workflow_id": "wf-2"}))

    holder = Run(Limited).start()
    assert "asyncio.Semaphore" in block_of(Renamed(Limited).start).message
    holder.evict()


def _fields(struct):
    return {name: getattr(struct, name) for name in struct.__struct_fields__}


def test_logs_traces_side_effects_and_allowed_lines_see_the_real_world(library, monkeypatch):
    monkeypatch.setenv("REGION", "eu")
    tracer, records = TracerProvider(shutdown_on_exit=False).get_tracer("test"), []
    log = logging.Logger("own")
    log.addFilter(records.append)

    class Observed(Workflow):
        @tracer.start_as_current_span("decorated")
        async def handle(self):
            log.warning("Here")
            span = tracer.start_span("inner")
            region = library.region()  # driftway: allow
            real = [span.start_time / 1e9, side_effect(library.default), records[0].created]
            return [real, region, library.default(), span.get_span_context().span_id]

    before = time.time()
    (real, region, hidden, span), again = (Run(Observed).start().result for _ in range(2))
    assert all(before - 1 <= at <= time.time() for at in real)
    assert (region, hidden) == ("eu", START)
    assert span != again[3]


def test_code_outside_workflows_is_as_before(start, library):
    start(Calls, "clocks")
    before = time.time()
    assert before <= library.default() <= library.Row().at <= time.time()
    assert library.token() != library.token()
    assert {type(f) for f in (time.time, datetime.now, random.random)} == {BuiltinFunctionType}
    random.seed(1)
    assert library.uniform(0, 1) == random.Random(1).random()
    random.seed()
    assert pickle.loads(pickle.dumps(library.monotonic)) is time.monotonic
    assert len(copy.deepcopy(os.urandom)(3)) == 3
    assert uuid.uuid4() != uuid.uuid4()
    assert asyncio.run(library.lock()) is True
    library.LOCK.release()


def test_open_connections_and_files_are_not_used(start, tmp_path):
    (tmp_path / "rows").write_text("a\n")
    database, (near, far) = sqlite3.connect(":memory:"), socket.socketpair()
    file = (tmp_path / "rows").open()
    uses = {
        "sqlite3": lambda: database.execute("CREATE TABLE made (id)"),
        "sqlite3.Cursor": lambda: database.cursor().execute("CREATE TABLE made (id)"),
        "socket": lambda: near.sendall(b"x"),
        "FileIO": lambda: next(file),
    }

    class Uses(Workflow):
        async def handle(self, name):
            uses[name]()

    with near, far, file:
        for name in uses:
            message = block_of(start, Uses, name).message
            assert name in message
            assert message.endswith("Move that work into an activity.")
        near.sendall(b"first")
        assert (far.recv(9), file.read()) == (b"first", "a\n")
    assert database.execute("SELECT name FROM sqlite_master").fetchall() == []
    database.close()


def test_time_zones_codecs_and_strptime_load_their_data(start):
    class Local(Workflow):
        async def handle(self):
            noon = datetime.strptime("1 July 2025 12", "%d %B %Y %H").replace(tzinfo=UTC)
            there = noon.astimezone(zoneinfo.ZoneInfo.no_cache("Europe/Berlin"))
            return [
                there.isoformat(),
                "é".encode("cp858").hex(),
                "\N{SNOWMAN}".encode("idna").hex(),
            ]

    assert start(Local).result == ["2025-07-01T14:00:00+02:00", "82", b"xn--n3h".hex()]


def test_each_run_has_its_own_class_attributes(start):
    @dataclasses.dataclass
    class Totals:
        counts: list

    unset = object()

    class Cart(Workflow):
        items = []  # noqa: RUF012
        nested = {"a": [unset]}  # noqa: RUF012
        totals = Totals([])

        def __init__(self):
            self.items.append("bag")

        async def handle(self, item):
            for held in self.items, self.nested["a"], self.totals.counts:
                held.append(item)
            await work(item)
            return [self.items, self.nested["a"] == [unset, item], self.totals.counts]

    for item in "rope", "lamp":
        assert start(Cart, item).finish().result == [["bag", item], True, [item]]
