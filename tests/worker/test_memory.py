"""One budget governs what a worker holds, and work that exceeds it still gets through."""

import asyncio
from collections import Counter

import pytest

from driftway.model.errors import UsageError
from driftway.model.events import ActivityCompleted, InboxPageRead
from driftway.model.limits import MIB
from driftway.store import staging
from driftway.store.writes import turns
from driftway.worker import memory_limit
from driftway.worker.activities.result_gate import GatedCall, ResultGate
from driftway.worker.memory_budget import DEFAULT_BYTES, MemoryBudget
from driftway.worker.workflows import cache as run_cache
from driftway.workflow import Workflow, activity, child, current_activity, signal, wait_condition
from tests.space import until
from tests.worker import flows

GIB = 1024 * MIB


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": GIB}, GIB),
        ("0::/", {"memory.max": "max"}, None),
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": GIB}, GIB),
        ("0::/unit", {"unit/memory.max": GIB, "unit/memory.high": MIB}, MIB),
        ("4:memory:/docker/abc\n3:cpu:/\n0::/", {"memory/memory.limit_in_bytes": GIB}, GIB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, None),
        (None, {}, None),
    ],
)
def test_the_container_limit_is_read_from_either_cgroup_version(tmp_path, membership, files, limit):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | {"proc/self/cgroup": membership} if membership else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert memory_limit.container_limit(tmp_path) == limit


@pytest.mark.parametrize(
    ("memory", "limit", "processes", "each"),
    [
        (None, None, 2, DEFAULT_BYTES),
        (None, None, 32, 256 * MIB),
        (None, 4 * GIB, 4, 512 * MIB),
        (" 1.5 gib ", None, 3, 512 * MIB),
        ("512Mi", 4 * GIB, 1, 512 * MIB),
        ("2GB", None, 2, 10**9),
        (GIB, None, 1, GIB),
    ],
)
def test_processes_share_the_budget(monkeypatch, memory, limit, processes, each):
    monkeypatch.setattr(memory_limit, "container_limit", lambda: limit)
    monkeypatch.setattr(memory_limit, "physical_bytes", lambda: 16 * GIB)
    assert MemoryBudget.of(memory, processes).total == each


@pytest.mark.parametrize("memory", ["512", "lots", "-1GiB", "", 0, True, 1.5])
def test_a_budget_that_is_no_size_or_too_small_is_refused(memory):
    with pytest.raises(UsageError, match=r"DW_MEMORY.* such as 512MiB"):
        MemoryBudget.of(memory)


async def test_only_activities_with_large_results_wait_for_room_and_they_can_be_cancelled():
    gate, resume, ended = ResultGate(MIB), asyncio.Event(), []

    async def call(name):
        async def code():
            try:
                await resume.wait()
            finally:
                ended.append(name)

        await GatedCall(gate, name).run(code())

    small, large, cancelled = (asyncio.create_task(call(n)) for n in ("small", "large", "large"))
    await asyncio.sleep(0)
    gate.add("large", MIB)
    resume.set()
    await small
    assert ended == ["small"]
    cancelled.cancel()
    await asyncio.wait([cancelled])
    assert cancelled.cancelled()
    assert ended == ["small", "large"]
    gate.remove(MIB)
    await large


@activity(timeout=60)
async def download(size: int) -> str:
    world = flows.WORLDS["all"]
    world.done.append("started")
    await world.gate.wait()
    world.done.append("returned")
    return "x" * size


class Gather(Workflow):
    async def handle(self, count: int, size: int) -> int:
        return sum(map(len, await asyncio.gather(*(download(size) for _ in range(count)))))


async def test_results_that_exceed_the_budget_are_produced_and_committed_a_few_at_a_time(
    space, client
):
    world, database = flows.WORLDS["all"], space.database()
    async with space.worker(Gather, download, memory="8MiB"):
        run = await client.start(Gather, 8, MIB // 2)
        await until(lambda: len(world.done) == 8)
        async with database.transaction() as holder:
            await holder.fetch("SELECT FROM driftway.runs FOR UPDATE")
            world.gate.set()
            await until(lambda: "returned" in world.done)
            assert world.done.count("returned") == 2
        assert await run.result(timeout=30) == 4 * MIB
    await database.close()
    turns = [item.turn for item in await run.history() if type(item.event) is ActivityCompleted]
    assert set(Counter(turns).values()) == {1}


class Collect(Workflow):
    received = 0

    @signal
    def add(self, text: str) -> None:
        self.received += len(text)

    async def handle(self) -> int:
        await wait_condition(lambda: self.received > 0)
        return self.received


@pytest.mark.long
async def test_a_run_reads_a_huge_inbox_in_several_turns_before_it_closes(space, client, cache):
    run = await client.start(Collect)
    async with space.worker(Collect):
        await until(run.history)
    for _ in range(10):
        await run.signal(Collect.add, "x" * 2_000_000)
    async with space.worker(Collect, cache=cache):
        assert await run.result(timeout=30) == 20_000_000
    pages = [item.event.last for item in await run.history() if type(item.event) is InboxPageRead]
    assert pages == [False, True]


@activity
async def echo(text: str) -> tuple[str, dict[str, str]]:
    return text, dict(current_activity().headers)


class Scatter(Workflow):
    async def handle(self, texts: list[str]) -> list[tuple[str, dict[str, str]]]:
        return list(await asyncio.gather(*map(echo, texts)))


class ScatterChildren(Workflow):
    async def handle(self, texts: list[str]) -> list[list[tuple[str, dict[str, str]]]]:
        return list(await asyncio.gather(*(child(Scatter, [text]) for text in texts)))


@pytest.mark.parametrize("headers", [{}, {"tenant": "é}"}])
async def test_a_large_turn_gives_each_step_its_own_arguments(space, client, monkeypatch, headers):
    monkeypatch.setattr(turns, "STAGED_TURN_BYTES", 0)
    monkeypatch.setattr(staging, "PIECE_CHARACTERS", 7)
    texts = ["plain", "nul \0", '{"type":"ActivityScheduled","step":1}', "é😀\\"]
    async with space.worker(Scatter, ScatterChildren, echo):
        run = await client.start(Scatter, texts, headers=headers)
        assert await run.result(timeout=30) == [(text, headers) for text in texts]
        run = await client.start(ScatterChildren, texts, headers=headers)
        assert await run.result(timeout=30) == [[(text, headers)] for text in texts]
    assert await space.sql("SELECT FROM driftway.staged_texts") == []


SHARED = [str(n) for n in range(50_000)]


class Hoard(Workflow):
    """Its history is tiny, whatever it keeps."""

    @signal
    def nudge(self) -> None: ...

    async def handle(self, size: int) -> None:
        kept = bytes(size), SHARED
        await wait_condition(lambda: not kept)


async def test_the_cache_is_limited_by_the_objects_that_runs_keep(space, client, monkeypatch):
    dropped, discard = set(), run_cache.CachedRun.discard

    def noted(cached):
        dropped.add(cached.row.workflow_id)
        discard(cached)

    monkeypatch.setattr(run_cache.CachedRun, "discard", noted)
    monkeypatch.setattr(run_cache, "resident_bytes", lambda: None)
    async with space.worker(Hoard, memory="8MiB"):

        async def keep(id, size):
            await until((await client.start(Hoard, size, id=id)).history)
            await asyncio.sleep(0.06)  # Runs are measured once they have been idle for a moment.

        for n in range(4):
            await keep(f"small-{n}", 0)
        assert not dropped
        for n in range(40):
            await keep(f"large-{n}", 2 * MIB)
            if dropped:
                break
        assert "small-0" in dropped
