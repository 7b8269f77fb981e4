import enum
import json
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict
from uuid import UUID

import msgspec
import pydantic
import pytest

from driftway.model.payloads.serializer import Serializer
from driftway.model.payloads.signatures import Signature
from driftway.release.samples import sample_calls, sample_values


class Kind(enum.Enum):
    CHARGE = 1
    REFUND = 2
    VOID = "void"


@dataclass
class Transfer:
    payer: str
    payee: str
    kind: Kind
    urgent: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass
class Tree:
    children: list["Tree"]
    parent: "Tree | None"


@dataclass
class Mail:
    to: str

    def __post_init__(self):
        if "@" not in self.to:
            raise ValueError("not an address")


class Card(msgspec.Struct, tag=True, rename="camel"):
    last_four: Annotated[str, msgspec.Meta(min_length=4, max_length=4)]


class Cash(msgspec.Struct, tag=True, array_like=True):
    cents: Annotated[int, msgspec.Meta(gt=5000, le=6000, multiple_of=50)]


class Point(NamedTuple):
    x: float
    y: float = 0


class Row(TypedDict):
    id: UUID
    day: NotRequired[date]


class Invoice(pydantic.BaseModel):
    currency: str = pydantic.Field(pattern="^[A-Z]{3}$")
    zip_code: str = pydantic.Field(pattern=r"^\d{5}$", alias="zip")
    share: float = pydantic.Field(gt=0, lt=1)
    link: pydantic.HttpUrl
    due: pydantic.AwareDatetime
    lines: list[Transfer] = pydantic.Field(min_length=3)


def decoded(annotation, literals=()):
    serializer = Serializer(annotation, "It")
    return [serializer.decode(value) for value in sample_values(serializer, literals)]


@pytest.mark.parametrize(
    "annotation",
    [
        *(Any, None, bytes, Decimal, datetime, timedelta, dict, list, set[int], tuple[int, str]),
        *(dict[UUID, Point], Tree, Mail, Card, Cash, Row, Invoice, pydantic.RootModel[list[int]]),
    ],
)
def test_each_kind_of_type_has_samples(annotation):
    assert decoded(annotation)


def test_samples_cover_each_choice():
    assert set(decoded(bool | None)) == {True, False, None}
    assert set(decoded(Literal["a", 2])) == {"a", 2}
    assert {type(value) for value in decoded(Card | Mail | int)[:3]} == {Card, Mail, int}
    assert {transfer.kind for transfer in decoded(Transfer)[:4]} == set(Kind)


def test_the_first_sample_is_full_and_shows_a_swap():
    first = decoded(Transfer)[0]
    assert first.payer != first.payee
    assert first.notes


def test_the_order_of_a_union_makes_no_difference():
    assert decoded(int | str) == decoded(str | int)


def test_literals_are_tried_with_their_neighbours():
    assert {99, 100, 101} <= set(decoded(int, [100, "gold"]))
    assert "gold" in decoded(str, [100, "gold"])
    assert "gold" in decoded(dict, ["gold"])[0]


def test_calls_give_and_omit_defaults():
    def pay(payer: int, payee: int, note: str = "", *, dry: bool = False): ...

    calls = sample_calls(Signature(pay, "pay"))
    payer, payee, _ = json.loads(bytes(calls[0].args))
    assert payer != payee
    assert json.loads(bytes(calls[0].keywords)).keys() == {"dry"}
    assert any(len(json.loads(bytes(call.args))) == 2 and not call.keywords for call in calls)


def test_a_type_that_refuses_everything_has_no_samples():
    assert decoded(Annotated[str, msgspec.Meta(pattern="^x{40}$")]) == []
