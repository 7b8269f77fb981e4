import asyncio
import dataclasses
import enum
import logging
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest

from driftway.client import (
    AlreadyStartedError,
    Client,
    InboxFullError,
    PayloadError,
    RunNotFoundError,
    UnavailableError,
    UsageError,
)
from driftway.client import run as run_module
from driftway.workflow import Workflow, activity
from tests.worker import flows
from tests.worker.flows import Chain, Inbox


async def test_an_id_is_taken_while_its_run_is_open_and_a_handle_stays_with_its_run(space, client):
    starts = (client.start(Inbox, id=" order-1 ") for _ in range(5))
    first, *others = await asyncio.gather(*starts, return_exceptions=True)
    assert [type(other) for other in others] == [AlreadyStartedError] * 4
    async with space.worker(flows):
        await first.signal(Inbox.close)
        await first.result()
        await client.start(Chain, 2, id="order-1", reuse="always")
        assert (await first.result(), await client.run("order-1").result()) == ([], 2)


async def test_another_client_hears_of_a_result(space, client):
    await client.start(Inbox, id="a")
    async with space.worker(flows), space.client() as other:
        with pytest.raises(TimeoutError, match="still open"):
            await other.run("a").result(timeout=0.05)
        waiting = asyncio.create_task(other.run("a").result())
        await client.run("a").signal("close")
        assert await waiting == []


@pytest.mark.parametrize("call", ["result", "describe", "history", "cancel", "terminate", "repair"])
async def test_an_unknown_id_is_named(client, call):
    with pytest.raises(RunNotFoundError, match="'nobody'"):
        await getattr(client.run("nobody"), call)()


@pytest.mark.parametrize("value", [float("nan"), "x" * 2**21, object()], ids=["nan", "big", "odd"])
@pytest.mark.usefixtures("small_payloads")
async def test_a_bad_payload_is_refused_and_the_rest_of_its_batch_starts(client, value):
    starts = (client.start("Echo", value if n == 1 else n) for n in range(3))
    _, refused, _ = await asyncio.gather(*starts, return_exceptions=True)
    assert isinstance(refused, PayloadError) and "\n" not in str(refused)
    assert len(await client.list()) == 2


async def test_a_full_inbox_refuses_signals_and_still_takes_a_cancel(client, monkeypatch):
    monkeypatch.setattr("driftway.client.messages.UNREAD_MESSAGES", 2)
    run = await client.start(Inbox)
    for n in range(2):
        await run.signal(Inbox.put, n)
    with pytest.raises(InboxFullError):
        await run.signal(Inbox.put, 2)
    await run.cancel()
    assert [m.kind for m in (await run.describe()).unread_messages] == ["signal"] * 2 + ["cancel"]


async def test_lists_are_filtered_and_paged_newest_first(client):
    for n in range(7):
        await client.start(Chain if n % 2 else Inbox, 1, id=f"r{n}", queue=f"q{n % 3}")
    first = await client.list(limit=4)
    rest = await client.list(before=first[-1].cursor)
    assert [run.id for run in first + rest] == [f"r{n}" for n in reversed(range(7))]
    assert [run.id for run in await client.list(type="Chain", queue="q0")] == ["r3"]
    with pytest.raises(UsageError, match="Use one of"):
        await client.list(status="open")


async def test_users_text_stays_text(space, client):
    id = "'; DROP TABLE driftway.runs; -- {a} % \\ é 🙂"
    async with space.worker(flows, queues=["q:'\"\\"], compatibility="m:'\"\\"):
        await client.start(Chain, 1, id=id, queue="q:'\"\\", compatibility="m:'\"\\")
        assert await client.run(id).result() == 1
    assert [run.id for run in await client.list()] == [id]


async def test_a_server_that_is_down_is_named_without_its_password(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    url = f"postgresql://app:hunter2@/app?host={tmp_path}"
    async with Client(database_url=url, redis_url=f"unix://:hunter2@{tmp_path}/none") as client:
        with pytest.raises(UnavailableError, match="DW_DATABASE_URL") as raised:
            await client.start("Chain", 1)
    assert "hunter2" not in f"{raised.value} {caplog.text} {client.settings}"


class Tier(enum.Enum):
    GOLD = "gold"


class Address(pydantic.BaseModel):
    lines: list[str]


@dataclasses.dataclass
class Invoice:
    id: UUID
    at: datetime
    total: Decimal
    scan: bytes
    tier: Tier | None
    to: Address
    counts: dict[int, tuple[str, float]]


@activity
def copy_invoice(invoice: Invoice) -> Invoice:
    assert isinstance(invoice.to, Address)
    return invoice


class Bill(Workflow):
    async def handle(self, invoice: Invoice) -> Invoice:
        return await copy_invoice(await copy_invoice(invoice))


@pytest.mark.parametrize("size", [10, 2**20])
async def test_a_typed_value_comes_back_equal(space, client, cache, size):
    invoice = Invoice(
        UUID(int=7),
        datetime(2027, 1, 2, 3, 4, 5, 6, UTC),
        Decimal("19.990"),
        b"\0\xff" * (size // 2),
        Tier.GOLD,
        Address(lines=["NUL \0", "🙂"]),
        {3: ("x", 0.1)},
    )
    async with space.worker(Bill, cache=cache):
        assert await (await client.start(Bill, invoice)).result() == invoice


async def test_a_wait_that_times_out_says_if_no_worker_has_the_type(client, monkeypatch):
    monkeypatch.setattr(run_module, "EXPLAIN_SECONDS", 30)
    with pytest.raises(TimeoutError, match="Start one that has Chian"):
        await (await client.start("Chian")).result(timeout=0.01)
