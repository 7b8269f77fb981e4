"""What would come back changed is refused, in one line with the path, the cause and the fix."""

import math
import tracemalloc
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import msgspec
import pydantic
import pytest

from driftway.model.errors import DefinitionError, PayloadError
from driftway.model.limits import PAYLOAD_DEPTH, UNION_DEPTH
from driftway.model.payloads.serializer import (
    UNTYPED,
    Serializer,
    encode_untyped,
    encode_untyped_args,
)
from tests.model.samples import (
    Admin,
    Approved,
    Box,
    Colour,
    Point,
    Point3,
    Review,
    Row,
    Slot,
    Team,
    User,
    refusal,
    through,
)

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


@dataclass
class Cents:
    amount: int

    def __post_init__(self):
        self.amount *= 100


@dataclass
class Loose:
    id: int
    extra: Any = field(compare=False)


@dataclass
class ById:
    id: int
    extra: Any

    def __eq__(self, other):
        return self.id == other.id


class StructById(msgspec.Struct):
    id: int
    extra: Any

    def __eq__(self, other):
        return self.id == other.id


@dataclass
class Signed:
    by: str


class WideSlot(Slot, frozen=True):
    width: int = 2


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Hidden(pydantic.BaseModel):
    token: str = pydantic.Field("", exclude=True)


class Private(pydantic.BaseModel):
    _count: int = 0


class Anything(pydantic.BaseModel):
    value: Any


class Text(str):
    pass


def private():
    model = Private()
    model._count = 1
    return model


CASES = [
    (float, math.nan, "has nan at $, which JSON cannot hold. Use None"),
    (float | None, math.inf, "has inf at $,"),
    (Any, {"a": [1, -math.inf]}, "has -inf at $['a'][1],"),
    (dict[float, int], {math.nan: 1}, "has nan at $[nan]"),
    (Box[float | None], Box(1.0, [math.nan]), "has nan at $.spares[0],"),
    (list[User], [User(name="a", score=math.nan)], "has nan at $[0].score,"),
    (float, 2**53 + 1, "is int, and would come back as float"),
    (Decimal, 0.1, "is float, and would come back as Decimal"),
    (int, 10**5000, "has an integer of too many digits. Pass hex()."),
    (int, True, "Expected `int`, got `bool`"),
    (int, 1.5, "Expected `int`, got `float`"),
    (int, "1", "Expected `int`, got `str`"),
    (None, 1, "Expected `null`, got `int`"),
    (str, "a\ud800", r"has the lone surrogate '\ud800' at $, which is not text. Pass bytes"),
    (Any, {"k": ["\udcff"]}, r"lone surrogate '\udcff' at $['k'][0],"),
    (Any, {"\udcff": 1}, "lone surrogate"),
    (User, User.model_construct(name="\udcff"), "surrogate"),
    (str, b"abc", "is bytes, and would come back as str"),
    (bytes, "abcd", "is str, and would come back as bytes"),
    (str, UUID(int=1), "is UUID, and would come back as str"),
    (Colour, "red", "is str, and would come back as Colour"),
    (date, NOON, "does not fit its annotation"),
    (Annotated[datetime, msgspec.Meta(tz=True)], NOON.replace(tzinfo=None), "with a timezone"),
    (datetime, NOON.replace(tzinfo=timezone(timedelta(seconds=561))), "Convert it to UTC"),
    (Any, Point(1), "at $ is Point, and would come back as dict. Annotate it as Point, or pass"),
    (Any, (1, 2), "is tuple, and would come back as list"),
    (Any, {1}, "is set, and would come back as list"),
    (Any, NOON, "is datetime, and would come back as str"),
    (Any, [Decimal(1)], "at $[0] is Decimal, and would come back as str"),
    (Any, Colour.RED, "is Colour, and would come back as str"),
    (Any, User(name="a"), "is User, and would come back as dict"),
    (dict, {"a": {"b": b""}}, "at $['a']['b'] is bytes"),
    (Any, {1: "a"}, "has int keys that would come back changed. Annotate it dict[int, ...]."),
    (dict[str, str], {1: "a", "1": "b"}, "has int keys"),
    (Any, {(1, 2): "a"}, "has tuple as the key of a dict, which JSON cannot hold. Use str"),
    (dict, {True: 1}, "has bool as the key"),
    (dict, {Point(1): 1}, "has Point as the key"),
    (Literal[Colour.RED], Colour.BLUE, 'Expected one of "red"'),
    (set, {UUID(int=1)}, "has members that would come back changed"),
    (set[int], [1, 1], "is list, and would come back as set"),
    (Sequence[int], (1,), "is tuple, and would come back as list"),
    (Row, {"name": "a", "nmae": "b"}, "would lose the key 'nmae'"),
    (Point, {"x": 1, "why": 2}, "is dict, and would come back as Point"),
    (Point, Point3(1), "is Point3, and would come back as Point. Annotate it as Point3"),
    (Box[Point], Box(Point3(1)), "at $.item is Point3"),
    (Slot, WideSlot("a"), "is WideSlot, and would come back as Slot"),
    (User, Admin(name="a"), "is Admin, and would come back as User"),
    (Team, Team(lead=Admin(name="a"), budget=1), "at $.lead is Admin"),
    (Approved, Signed("a"), "is Signed, and would come back as Approved"),
    (Approved | Signed, Signed("a"), "Approved and Signed look the same in JSON. Tell them apart"),
    (Signed | Approved, Signed("a"), "Approved and Signed look the same in JSON"),
    (list[int] | tuple[int, ...], [1], "is list, and would come back as tuple"),
    (UUID | str, str(UUID(int=1)), "is str, and would come back as UUID"),
    (User | Point, 3, "It is none of User"),
    (Review, Review(Point(1)), "- at `$.decision`"),
    (Cents, Cents(1), "at $.amount would come back changed"),
    (Loose, Loose(1, (2,)), "at $.extra is tuple"),
    (list[ById], [ById(1, NOON)], "at $[0].extra is datetime"),
    (StructById, StructById(1, b""), "at $.extra is bytes"),
    (Private, private(), "at $._count would come back changed"),
    (Anything, Anything(value=NOON), "at $.value is datetime"),
    (Any, Path("a"), "Path at $, which cannot be encoded. Convert it"),
    (Any, {"f": [object()]}, "has object at $['f'][0], which cannot be encoded"),
    (str, Text("a"), "has Text at $,"),
    (Any, Point, "has type at $,"),
]


@pytest.mark.parametrize(("annotation", "value", "said"), CASES, ids=[case[2] for case in CASES])
def test_a_value_that_would_change_is_refused(annotation, value, said):
    assert said in refusal(annotation, value)


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ([Box(math.nan)], r"has nan at \$\[0\].item"),
        ({1: "a", "1": "b"}, "two keys at . that are the same in JSON"),
        ("\ud800", "lone surrogate"),
        ([10**5000], "too many digits"),
        ([Login(password="a")], "at Login.password is a SecretStr"),
        (Team(lead=Admin(name="a"), budget=1), "at Team.lead is Admin"),
        (msgspec.Raw(b"1,2"), "cannot be encoded"),
        (print, "cannot be encoded"),
    ],
    ids=range(8),
)
def test_a_sender_that_knows_no_annotation_still_loses_nothing(value, said):
    with pytest.raises(PayloadError, match=f"^Argument 2 of Pay .*{said}"):
        encode_untyped_args([1, value], "Pay")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Login, Login(password="hunter2")),
        (Hidden, Hidden(token="hunter2")),
        (Team, {"lead": "hunter2"}),
        (int, "hunter2"),
    ],
)
def test_a_refusal_does_not_quote_the_value(annotation, value):
    assert "hunter2" not in refusal(annotation, value)


@pytest.mark.parametrize(
    "data", [b"", b"{", b"NaN", b"1e999", b'"\\ud800"', b'"\xff"', b"[" * 100_000], ids=range(7)
)
def test_bad_json_is_a_payload_error(data):
    with pytest.raises(PayloadError, match=r"^The value does not fit"):
        UNTYPED.decode(data)


def test_whatever_a_classs_own_check_raises_is_a_payload_error_on_one_line():
    @dataclass
    class Checked:
        n: int

        def __post_init__(self):
            raise LookupError("no such\n\x1b[31mnumber")

    with pytest.raises(PayloadError, match=r"no such \\x1b\[31mnumber"):
        Serializer(Checked, "It").decode(b'{"n":1}')


def test_a_type_that_could_never_be_read_is_refused_before_any_value():
    @dataclass
    class Seeded:
        seed: InitVar[int]

    with pytest.raises(DefinitionError, match=r"^It has a type that cannot be stored.*InitVar"):
        Serializer(list[Seeded], "It")


def test_the_size_limit_is_exact_and_counts_bytes(small_payloads):
    assert len(through(str, "a" * (small_payloads - 2))) == small_payloads - 2
    assert "2,097,153 bytes of JSON is over the limit" in refusal(str, "a" * (small_payloads - 1))
    assert "over the limit" in refusal(str, "é" * (small_payloads // 2))


def test_the_size_limit_is_for_all_arguments_together(small_payloads):
    with pytest.raises(PayloadError, match=r"^The arguments of Pay.*over the limit"):
        encode_untyped_args(["a" * (small_payloads // 2)] * 2, "Pay")


@pytest.mark.parametrize("part", ["a" * 100_000, b"a" * 100_000], ids=["str", "bytes"])
def test_a_huge_value_is_refused_without_being_encoded(part, small_payloads):
    value = [part] * 1000
    tracemalloc.start()
    try:
        assert "over the limit" in refusal(Any, value)
        assert tracemalloc.get_traced_memory()[1] < small_payloads
    finally:
        tracemalloc.stop()


def test_a_small_value_that_would_unfold_to_gigabytes_is_refused():
    with pytest.raises(PayloadError, match="over the limit"):
        encode_untyped([[[0] * 2000] * 2000] * 200, "It")


def nested(depth, wrap=lambda inner: [inner], value=0):
    for _ in range(depth):
        value = wrap(value)
    return value


@dataclass(eq=False)
class Link:
    next: "Link | Point | None"


def test_the_depth_limit_is_exact():
    assert through(Any, nested(PAYLOAD_DEPTH)) == nested(PAYLOAD_DEPTH)
    assert "more than 128 levels deep" in refusal(Any, nested(PAYLOAD_DEPTH + 1))


def test_the_depth_limit_for_unions_is_exact():
    link, depth = through(Link, nested(UNION_DEPTH, Link, None)), 0
    while link:
        link, depth = link.next, depth + 1
    assert depth == UNION_DEPTH
    assert "unions nested more than 50" in refusal(Link, nested(UNION_DEPTH + 1, Link, None))


def test_very_deep_and_circular_values_are_refused():
    circle = {}
    circle["self"] = circle
    for value in (circle, nested(20_000), msgspec.Raw(b"[" * 200 + b"]" * 200)):
        assert "levels deep, or contains itself. Flatten it." in refusal(Any, value)
