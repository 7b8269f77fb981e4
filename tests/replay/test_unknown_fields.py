"""Starts and messages with fields that the build which first reads them does not have."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from driftway.model import events as ev
from driftway.model.payloads.serializer import encode_untyped_args
from driftway.replay import Blocked
from driftway.workflow import Workflow, activity, query, signal, wait_condition
from tests.replay.driver import decoded, raw


@dataclass
class Line:
    price: Decimal


@dataclass
class Voucher:
    code: str


@dataclass
class Order:
    lines: dict[str, list[Line | Voucher]]
    at: datetime | None = None


@dataclass
class GiftLine(Line):
    gift: bool = False


@dataclass
class GiftOrder:
    lines: dict[str, list[GiftLine | Voucher]]
    at: datetime | None = None
    gift: bool = False


@activity
async def pack(what: str) -> Voucher: ...


class Old(Workflow, name="Shop"):
    @signal
    async def amend(self, order: Order):
        await pack(describe(order))

    async def handle(self, order: Order):
        await pack(describe(order))
        await wait_condition(lambda: False)


class New(Workflow, name="Shop"):
    @signal
    async def amend(self, order: GiftOrder):
        await pack(describe(order))

    @query
    def seen(self) -> GiftOrder:
        return self.order

    async def handle(self, order: GiftOrder):
        self.order = order
        await pack(describe(order))
        await wait_condition(lambda: False)


def describe(order):
    parts = [order, *order.lines["a"]]
    gifts = sum(getattr(part, "gift", False) for part in parts)
    return f"{gifts} gifts, {order.lines['a'][-1].price}, {order.at and order.at.tzinfo}"


SENT = {"lines": {"a": [{"code": "x"}, {"price": "1.10", "gift": True}]}, "gift": True}


def test_a_start_replays_as_it_was_first_read_and_history_keeps_the_fields(start):
    run = start(Old, SENT)
    [started] = run.of(ev.WorkflowStarted)
    assert started.ignored == ((0, "gift"), (0, "lines", "a", 1, "gift"))
    assert decoded(started.args) == [SENT]
    assert run.deploy(New).query("seen")["gift"] is False


def test_only_messages_that_the_new_build_reads_first_have_the_new_fields(start):
    at = datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Berlin"))
    message = ev.SignalReceived("m", "amend", encode_untyped_args([SENT | {"at": at}], "amend"))
    run = start(Old, SENT)
    run.turn(message)
    run.deploy(New).turn(*run.of(ev.SignalReceived))  # A reset redelivers the recorded event.
    assert run.called[1:] == [f"pack {n} gifts, 1.10, Europe/Berlin" for n in (0, 2)]
    run.reload()


def test_an_answer_by_token_that_does_not_decode_blocks_the_run(start):
    run = start(Old, SENT)
    with pytest.raises(Blocked, match="The result of pack"):
        run.turn(ev.ActivityCompleted(1, raw({"coupon": "x"}), outside=True))


class Tags(TypedDict):
    size: int


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    tags: Tags


class Renaming(BaseModel):
    name: str

    def __init__(self, **fields):
        super().__init__(name=fields.get("title", fields.get("name")))


def test_fields_that_a_model_reads_in_its_own_way_are_not_left_out(start):
    class Reader(Workflow):
        async def handle(self, open: Open, renaming: Renaming):
            return [open.model_dump(), renaming.name]

    sent = {"tags": {"size": 1, "colour": "red"}, "note": "x"}
    assert start(Reader, sent, {"title": "Ada"}).result == [sent, "Ada"]
