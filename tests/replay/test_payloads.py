"""Payloads inside a run: the clock that judges them, and steps that were stored with no notes."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pydantic
import pytest
from msgspec import Raw

from driftway.model import events as ev
from driftway.model.payloads.signatures import Signature
from driftway.replay import Blocked
from driftway.replay.commands.arguments import Call
from driftway.workflow import Workflow, activity, register_converter, wait_condition
from tests.replay.driver import START, Run


class Booking(pydantic.BaseModel):
    when: pydantic.FutureDatetime
    note: str = ""


@activity
async def confirm(booking: Booking, *, at: datetime | None = None) -> None: ...


class Visit(Workflow):
    async def handle(self, booking: Booking) -> None:
        await confirm(booking)
        await wait_condition(lambda: False)


def booking_at(seconds):
    return {"when": datetime.fromtimestamp(START + seconds, UTC).isoformat()}


def test_a_future_date_in_plain_json_is_judged_by_the_time_of_its_turn():
    with pytest.raises(Blocked, match="should be in the future"):
        Run(Visit).start(booking_at(-5))
    run = Run(Visit, cache=False)
    run.start(booking_at(5))
    run.now += 3600
    run.turn(ev.ActivityCompleted(1, Raw(b"null")))
    assert len(run.rows) == 2


def test_a_call_means_the_same_as_one_that_was_stored_with_no_notes():
    at = datetime(2999, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))
    signature = Signature(confirm.fn, "confirm")
    call = Call("confirm", signature, [Booking(when=at)], {"at": at}, frozenset())
    stored = (
        Raw(b'[{"when":"2999-01-01T00:00:00+09:00","note":""}]'),
        Raw(b'{"at":"2999-01-01T00:00:00+09:00"}'),
    )
    assert call.encode() != stored
    assert call.canonical(call.encode()) == call.canonical(stored)


class Sku:
    def __init__(self, code):
        self.code = code


register_converter(Sku, str, encode=lambda sku: sku.code, decode=Sku)


class Stock(Workflow):
    async def handle(self, sku: Sku, at: datetime) -> tuple[Sku, str]:
        return sku, str(at.tzinfo)


def test_a_turn_may_use_a_converter_and_load_a_zone_that_the_process_has_not_seen():
    at = b'{"$driftway":{"zone":{"key":"Asia/Thimphu"}},"$value":"2025-01-01T09:00:00+06:00"}'
    run = Run(Stock).start("a1", Raw(at))
    assert bytes(run.closing.result) == b'["a1","Asia/Thimphu"]'
