import enum
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import pydantic
import pytest

from driftway.model.errors import DefinitionError, PayloadError
from driftway.model.payloads.serializer import Serializer, encode_untyped
from driftway.workflow import upcast


@dataclass
class Offer:
    percent: int = 0
    until: datetime | None = None


@dataclass
class Coupon:
    discount: int
    code: str


class Size(enum.Enum):
    LARGE = "large"


class Basket(pydantic.BaseModel):
    offers: dict[Size, list[Offer | Coupon]]


@upcast(Offer)
def rename_fields(stored):
    names = {"discount": "percent", "expires": "until"}
    return {names.get(key, key): value for key, value in stored.items()}


@upcast(Size)
def rename_big(stored):
    return "large" if stored == "big" else stored


def test_old_json_is_upcast_at_any_depth_and_only_for_the_member_that_it_fits():
    stored = b'{"offers": {"big": [{"discount": 30}, {"discount": 5, "code": "x"}]}}'
    serializer = Serializer(Basket, "The basket")
    basket = serializer.decode(stored)
    assert basket.offers == {Size.LARGE: [Offer(30), Coupon(5, "x")]}
    assert serializer.decode(serializer.encode(basket)) == basket


def test_a_renamed_field_keeps_its_time_zone():
    at = datetime(2025, 3, 29, 9, tzinfo=ZoneInfo("Europe/Berlin"))
    [offer] = Serializer(list[Offer], "Offers").decode(encode_untyped([{"expires": at}], "Offers"))
    assert (offer.until, offer.until.tzinfo) == (at, at.tzinfo)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda stored: stored["missing"], "raise KeyError"),
        (lambda stored: None, "Make the upcast return the JSON"),
        (lambda stored: {"cents": stored["cents"] * 100}, "would come back changed"),
    ],
)
def test_a_faulty_upcast_refuses_the_value_before_it_is_stored(fn, message):
    @dataclass
    class Price:
        cents: int

    serializer = Serializer(Price, "The price")
    serializer.encode(Price(1))
    upcast(Price)(fn)
    with pytest.raises(PayloadError, match=message):
        serializer.encode(Price(1))


def test_only_a_class_with_fields_or_members_can_have_an_upcast():
    for wrong in (int, list[Offer], rename_big):
        with pytest.raises(DefinitionError, match=r"Write @upcast\(Type\)"):
            upcast(wrong)
