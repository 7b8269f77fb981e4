"""What goes in comes out, with its type."""

import enum
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from typing_extensions import TypeAliasType

from driftway.model.errors import PayloadError
from driftway.model.payloads.serializer import Serializer, encode_untyped
from tests.model.samples import (
    Admin,
    Approved,
    Box,
    Cat,
    Colour,
    Dog,
    Level,
    Order,
    Paid,
    Pair,
    Point,
    Point3,
    Refunded,
    Rejected,
    Review,
    Row,
    Slot,
    Team,
    User,
    through,
)

ID = UUID(int=7)
NOON = datetime(2026, 3, 1, 12, 0, 0, 123456, tzinfo=UTC)
NAIVE = NOON.replace(tzinfo=None)
ADA = User(name="Ada", joined=NOON)
TEAM = Team(lead=ADA, budget=Decimal("1.10"))
Verdict = Approved | Rejected
UserId = NewType("UserId", int)


class Aliased(pydantic.BaseModel, extra="forbid", strict=True):
    first_name: str = pydantic.Field(validation_alias="firstName", serialization_alias="first")
    born: date

    @pydantic.computed_field
    def initial(self) -> str:
        return self.first_name[0]


class Rate(enum.Enum):
    NONE = None
    HALF = 0.5


class Open(pydantic.BaseModel, extra="allow"):
    id: int


@dataclass(slots=True, kw_only=True)
class Counted:
    verdict: Verdict
    _note: str = ""
    seen: int = field(default=0, init=False)


class Filed(msgspec.Struct, rename="camel", tag="filed"):
    final_verdict: Verdict
    appeal: Verdict | msgspec.UnsetType = msgspec.UNSET


class Docket(TypedDict):
    verdict: Verdict
    appeal: "NotRequired[Verdict]"


class Ruling(NamedTuple):
    verdict: Verdict
    day: int = 1


def counted():
    value = Counted(verdict=Approved("a"), _note="private")
    value.seen = 3
    return value


CASES = [
    (None, None),
    (bool, True),
    (int, -(2**63) - 1),
    (int, 10**400),
    (Any, [2**64, -(10**30)]),
    (float, -0.0),
    (float, 5e-324),
    (Any, [1.0, 1e22, 1, True]),
    (str, 'a\0b\r\n\ufeff\u2028"\\😀'),
    (Any, {"z": [None], "\0": {"a": "NaN"}}),
    (object, {"a": 1}),
    (bytes, bytes(range(256))),
    (bytearray, bytearray(b"\xff")),
    (Decimal, Decimal("1.100")),
    (Decimal, Decimal("1E+400")),
    (Decimal, Decimal("NaN")),
    (Decimal, Decimal("sNaN")),
    (UUID, ID),
    (UserId, 4),
    (datetime, NOON),
    (datetime, NAIVE),
    (datetime, NOON.astimezone(timezone(timedelta(hours=5, minutes=30)))),
    (date, date(1, 1, 1)),
    (time, time(1, 2, 3, 4)),
    (timedelta, timedelta(days=-3, microseconds=1)),
    (Colour, Colour.RED),
    (Level, Level.HIGH),
    (Rate, Rate.HALF),
    (dict[str, Rate], {"a": Rate.NONE}),
    (Box[Literal[Colour.RED]] | Box[Literal[Colour.BLUE]], Box(Colour.BLUE)),
    (Literal["a", 1], 1),
    (Annotated[int, msgspec.Meta(gt=0)], 1),
    (tuple[int, str], (1, "a")),
    (tuple[Point, ...], (Point(1),)),
    (set[int], {3}),
    (frozenset[Point], frozenset({Point(1)})),
    (Sequence[Point], [Point(1)]),
    (Mapping[str, Point], {"a": Point(1)}),
    (dict[int, str], {2: "b", 1: "a"}),
    (dict[UUID, Colour], {ID: Colour.BLUE}),
    (dict[Colour, date], {Colour.RED: date(2026, 1, 1)}),
    (Row, {"name": "a", "at": NOON}),
    (Pair, Pair(1, "a")),
    (Order, Order(ID, Decimal("9.90"), NOON, Colour.RED, [Point(1, 2)])),
    (Slot, Slot("Hall", 3)),
    (Box[Point], Box(Point(1), [Point(2)])),
    (User, ADA),
    (Team, TEAM),
    (Aliased, Aliased(firstName="Ada", born=date(1815, 12, 10))),
    (Open, Open(id=1, other=[2])),
    (pydantic.RootModel[list[UUID]], pydantic.RootModel[list[UUID]]([ID])),
    (list[User], [ADA]),
    (dict[str, list[Team | None]], {"a": [TEAM, None]}),
    (Box[User], Box(ADA)),
    (int | str | None, "1"),
    (int | float, 1),
    (int | float, 1.0),
    (Paid | Refunded, Refunded(1)),
    (Verdict, Approved("a")),
    (Verdict, Rejected("a", "late")),
    (Cat | Dog, Dog("Rex")),
    (Point | Point3, Point(1)),
    (Point | Point3, Point3(1)),
    (User | Admin, ADA),
    (User | Admin, Admin(name="Bo")),
    (User | Team | Point | Slot | str | None, TEAM),
    (User | Team | Point | Slot | str | None, Slot("Hall")),
    (User | Team | Point | Slot | str | None, None),
    (Point | dict[str, int], Point(1)),
    (Point | dict[str, int], {"x": 1, "other": 2}),
    (UUID | str, ID),
    (UUID | str, ID.hex),
    (date | datetime, NOON),
    (date | datetime, NOON.date()),
    (Decimal | float | str, 1.5),
    (Decimal | float | str, Decimal("1.5")),
    (list[int] | list[str], []),
    (list[int] | list[str], ["1"]),
    (dict[str, tuple[Verdict, ...]], {"a": (Rejected("a", "b"), Approved("c"))}),
    (Annotated[list[Verdict], msgspec.Meta(min_length=1)], [Approved("a")]),
    (TypeAliasType("Outcome", Verdict), Approved("a")),
    (NewType("Verdicts", list[Verdict]), [Approved("a")]),
    (Review, Review(Approved("a"), TEAM, [Review(Rejected("b", "c"), ADA)])),
    (Box[Verdict], Box(Approved("a"), [Rejected("b", "c")])),
    (Box[Approved] | Box[Rejected], Box(Rejected("a", "b"))),
    (Counted, counted()),
    (Filed, Filed(Approved("a"))),
    (Filed | Paid, Filed(Approved("a"), Rejected("b", "c"))),
    (Docket, {"verdict": Approved("a")}),
    (Ruling, Ruling(Rejected("a", "b"), 2)),
]


@pytest.mark.parametrize(("annotation", "value"), CASES, ids=lambda part: f"{part!a:.30}")
def test_a_value_comes_back_as_it_went(annotation, value):
    # A repr also shows what == overlooks: types, key order, trailing zeros and UTC offsets.
    back = repr(through(annotation, value)).replace("TzInfo(0)", repr(UTC))  # pydantic's UTC.
    assert back == repr(value)


@pytest.mark.parametrize(
    ("annotation", "value", "back"),
    [
        (float, 3, 3.0),
        (Decimal, 3, Decimal(3)),
        (int, Level.LOW, 1),
        (dict[str, int], OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
        (tuple[int, str], Pair(1, "a"), (1, "a")),
    ],
)
def test_an_equal_value_of_a_near_type_comes_back_as_annotated(annotation, value, back):
    assert repr(through(annotation, value)) == repr(back)


@pytest.mark.parametrize("fold", [0, 1])
def test_a_zoned_time_keeps_its_instant_and_offset_in_the_repeated_hour(fold):
    value = datetime(2026, 10, 25, 2, 30, fold=fold, tzinfo=ZoneInfo("Europe/Paris"))
    back = through(datetime, value)
    assert (back.timestamp(), back.utcoffset()) == (value.timestamp(), value.utcoffset())


def test_a_class_that_compares_by_identity_travels():
    @dataclass(eq=False)
    class Token:
        text: str

    assert through(list[Token], [Token("a")])[0].text == "a"


def test_the_stored_form_is_plain_json_with_no_class_names():
    value = Order(ID, Decimal("9.90"), NOON, Colour.RED, [Point(1, 2)])
    assert Serializer(Order, "It").encode(value) == (
        b'{"id":"00000000-0000-0000-0000-000000000007","total":"9.90",'
        b'"placed":"2026-03-01T12:00:00.123456Z","colour":"red","points":[{"x":1,"y":2}],'
        b'"weight":null}'
    )


def test_a_value_that_was_read_without_its_defaults_is_passed_on_with_them():
    point = Serializer(Point, "It").decode(b'{"x":1}')
    assert Serializer(Point, "It").encode(point) == encode_untyped(point, "It") == b'{"x":1,"y":0}'


@dataclass
class Step:
    then: "Step | NamedStep | None"


@dataclass
class NamedStep:
    then: "Step | NamedStep | None"
    name: str = ""


def test_a_deep_tree_of_unions_is_not_read_once_for_every_path_through_it():
    value = None
    for make in [Step, NamedStep] * 20:
        value = make(value)
    assert through(NamedStep, value) == value
    with pytest.raises(PayloadError, match="is none of"):
        Serializer(Step, "It").decode(b'{"then":' * 40 + b"1" + b"}" * 40)


def test_equal_parts_do_not_come_back_as_one_object():
    first, second = through(Box[Verdict], Box(Approved("a"), [Approved("a")] * 2)).spares
    assert first is not second


@pytest.mark.skipif(sys.version_info < (3, 12), reason="The type statement is new in 3.12")
def test_a_type_alias_may_contain_itself():
    names = {}
    exec("type Json = int | list[Json] | dict[str, Json]", names)
    assert through(names["Json"], {"a": [1, {}]}) == {"a": [1, {}]}


def test_sets_are_stored_in_order_and_the_original_is_left_alone():
    letters = set("qwertyuiop")
    value = Box({"z": letters, "a": set()})
    data = Serializer(Box[dict[str, set[str]]], "It").encode(value)
    assert list(msgspec.json.decode(data)["item"].items()) == [("z", list(letters)), ("a", [])]
    assert data == encode_untyped(value, "It")
    assert value.item["z"] is letters


@pytest.mark.parametrize("value", [ADA, Review(Approved("a"), TEAM), Slot("Hall"), NOON, b"\xff"])
def test_a_sender_that_knows_only_a_name_is_read_by_the_receivers_annotation(value):
    assert Serializer(type(value), "It").decode(encode_untyped(value, "It")) == value


def test_json_typed_by_hand_may_use_a_models_aliases():
    typed = b'{"firstName": "Ada", "born": "1815-12-10"}'
    assert Serializer(Aliased, "It").decode(typed).first_name == "Ada"


def test_pydantic_is_not_imported_for_those_who_do_not_use_it():
    code = (
        "import sys, dataclasses, uuid; from driftway.model.payloads.serializer import Serializer\n"
        "A = dataclasses.make_dataclass('A', [('id', uuid.UUID | str)])\n"
        "print(Serializer(A, 'It').encode(A('x')).decode(), 'pydantic' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert done.stdout == b'{"id":"x"} False\n', done.stderr
