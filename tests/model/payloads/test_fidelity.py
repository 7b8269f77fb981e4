"""A value comes back equal in what `==` overlooks too: order, zones, unset fields and bytes."""

import copy
import functools
import json
import operator
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from fractions import Fraction
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, TypedDict
from zoneinfo import ZoneInfo

import dateutil.tz
import msgspec
import pydantic
import pytest
import pytz
from msgspec import Raw

from driftway.model.errors import DefinitionError, PayloadError
from driftway.model.payloads.serializer import (
    UNTYPED,
    Serializer,
    brief,
    decode_shown,
    encode_untyped,
    encode_untyped_args,
    encodes_as,
)
from driftway.workflow import register_converter
from tests.model.samples import Approved, Box, Colour, Point, Rejected, refusal, through

BERLIN = ZoneInfo("Europe/Berlin")
NINE = datetime(2025, 3, 29, 9, tzinfo=BERLIN)
WORDS = ["pear", "fig", "apple", "quince", "lime", "date", "kiwi", "plum"]


def read(annotation, data):
    return Serializer(annotation, "It").decode(data)


def model_of(inner, **config):
    return pydantic.create_model("Holder", a=(inner, ...), __config__=config)


def record(make):
    def build(inner):
        cls = make(inner)
        return cls, lambda part: cls(a=part), operator.attrgetter("a"), lambda text: {"a": text}

    return build


def keyed(annotation):
    def wrap(part):
        return {"a": part}

    return annotation, wrap, operator.itemgetter("a"), wrap


def in_union(inner):
    cls, *rest = HOLDERS["dataclass"](inner)
    return cls | Approved | None, *rest


def in_row(cls):
    return cls, cls, lambda row: row.a, lambda text: [text]


def in_root(cls):
    return cls, cls, lambda model: model.root, lambda text: text


def in_model_list(inner):
    cls = model_of(inner)
    outer = model_of(dict[int, list[cls]])
    return (
        outer,
        lambda part: outer(a={1: [cls(a=part)]}),
        lambda held: held.a[1][0].a,
        lambda text: {"a": {"1": [{"a": text}]}},
    )


def in_renamed(inner):
    cls = msgspec.defstruct("Holder", [("a", inner)], rename="upper", frozen=True)
    return cls, cls, lambda held: held.a, lambda text: {"A": text}


# Each gives an annotation, and functions to put a part in, take it out, and place its JSON.
HOLDERS = {
    "bare": lambda inner: (inner, *[lambda part: part] * 3),
    "dataclass": record(lambda inner: make_dataclass("Holder", [("a", inner)], frozen=True)),
    "model": record(lambda inner: model_of(inner, frozen=True)),
    "struct": in_renamed,
    "array struct": lambda t: in_row(msgspec.defstruct("Holder", [("a", t)], array_like=True)),
    "named tuple": lambda inner: in_row(NamedTuple("Holder", [("a", inner)])),
    "typed dict": lambda inner: keyed(TypedDict("Holder", {"a": inner})),
    "dict": lambda inner: keyed(dict[str, inner]),
    "union": in_union,
    "root model": lambda inner: in_root(pydantic.RootModel[inner]),
    "nested models": in_model_list,
}
holders = pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)


@holders
@pytest.mark.parametrize("kind", [set, frozenset])
def test_a_set_iterates_in_its_stored_order_and_is_stored_in_the_senders_order(holder, kind):
    annotation, put, take, place = holder(kind[str])
    back = read(annotation, json.dumps(place([*WORDS, "fig"])).encode())
    assert list(take(back)) == WORDS
    assert isinstance(take(back), kind)
    for value in (back, put(kind(WORDS))):
        assert json.loads(Serializer(annotation, "It").encode(value)) == place(list(take(value)))
        assert encodes_as([value], Raw(msgspec.json.encode([place(list(take(value)))])))


def test_a_set_matches_the_sorted_form_that_older_releases_stored():
    assert encodes_as([set(WORDS)], Raw(msgspec.json.encode([sorted(WORDS)])))


def test_sets_inside_the_members_of_a_set_keep_their_order():
    stored = [WORDS[4:], ["b", "a"], WORDS[:4]]
    assert list(map(list, read(set[frozenset[str]], json.dumps(stored).encode()))) == stored


def test_sets_of_other_members_keep_their_stored_order_when_their_class_gains_a_field():
    grown = make_dataclass("Person", [("name", str), ("age", int, field(default=0))], frozen=True)
    stored = json.dumps([{"name": word} for word in WORDS]).encode()
    assert [person.name for person in read(set[grown], stored)] == WORDS
    assert list(read(set[Colour], b'["red","blue"]')) == [Colour.RED, Colour.BLUE]
    nested = read(set[frozenset[str]], json.dumps([sorted(WORDS), ["a"]]).encode())
    assert [list(inner) for inner in nested] == [sorted(WORDS), ["a"]]


def test_a_set_that_a_validator_rebuilds_has_an_order_too():
    lower = pydantic.AfterValidator(lambda words: {word.lower() for word in words})
    back = read(
        model_of(Annotated[set[str], lower]),
        json.dumps({"a": WORDS}).upper().replace('"A"', '"a"').encode(),
    )
    assert list(back.a) == sorted(WORDS)


def test_a_set_of_integers_keeps_its_stored_order_too():
    assert list(read(set[int], b"[1,10,2,8]")) == [1, 10, 2, 8]


def test_a_decoded_set_behaves_as_a_set_and_keeps_its_order():
    rng = random.Random(1)
    operators = ["or", "and", "sub", "xor"]
    methods = ["union", "intersection", "difference", "symmetric_difference"]
    names = [f"__{kind}{name}__" for name in operators for kind in ("", "i", "r")]
    names += [*methods, "update", *(f"{name}_update" for name in methods[1:])]
    for name in names * 5:
        first, second = rng.sample(WORDS, 5), rng.sample(WORDS, 4)
        ours, plain = read(set[str], json.dumps(first).encode()), set(first)
        got, expected = getattr(ours, name)(set(second)), getattr(plain, name)(set(second))
        assert (got, ours, set(iter(ours))) == (expected, plain, plain)
        order = list(dict.fromkeys(first + sorted(second)))
        if name in ("__ror__", "__rxor__"):
            order = list(dict.fromkeys(sorted(second) + first))
        result = ours if got is None else got
        assert list(result) == [word for word in order if word in result]
    ours = read(set[str], b'["b","c","a"]')
    assert (repr(ours), repr(ours - ours)) == ("{'b', 'c', 'a'}", "set()")
    for twin in (ours.copy(), copy.copy(ours), copy.deepcopy(ours)):
        twin.add("0")
        twin.remove("c")
        assert (list(twin), twin.pop(), twin) == (["b", "a", "0"], "0", {"a", "b"})
    frozen = read(frozenset[str], b'["b","a"]')
    assert ({frozen: 1}[frozenset("ab")], repr(frozen)) == (1, "frozenset({'b', 'a'})")


MOMENTS = [
    NINE,
    datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=BERLIN),
    datetime(2025, 3, 30, 2, 30, tzinfo=BERLIN),  # An hour that the clocks skip.
    NINE.replace(tzinfo=None, fold=1),
    NINE.replace(tzinfo=timezone(timedelta(hours=1), "CET")),
    time(9, tzinfo=BERLIN),
]


@holders
def test_a_time_keeps_its_zone_and_fold_whoever_sends_it(holder):
    for moment in MOMENTS:
        annotation, put, take, _ = holder(type(moment))
        assert repr(take(through(annotation, put(moment)))) == repr(moment)
        assert repr(take(read(annotation, encode_untyped(put(moment), "It")))) == repr(moment)


@pytest.mark.parametrize("holder", [HOLDERS["bare"], HOLDERS["model"]])
def test_members_of_sets_and_keys_of_dicts_keep_their_zones(holder):
    moments = [NINE, NINE.replace(day=1, tzinfo=ZoneInfo("Asia/Tokyo")), NINE.replace(tzinfo=UTC)]
    for inner, value in [
        (set[datetime], set(moments)),
        (dict[datetime, int], dict.fromkeys(moments, 1)),
    ]:
        annotation, put, take, _ = holder(inner)
        back = take(through(annotation, put(value)))
        assert {at: str(at.tzinfo) for at in back} == {at: str(at.tzinfo) for at in moments}


@pytest.mark.parametrize(
    "moment",
    [
        pytz.timezone("Europe/Berlin").localize(NINE.replace(tzinfo=None)),
        pytz.timezone("Europe/Berlin").localize(NINE.replace(tzinfo=None)) + timedelta(2),
        NINE.astimezone(pytz.utc),
        NINE.replace(tzinfo=dateutil.tz.gettz("Europe/Berlin")),
    ],
    ids=repr,
)
def test_pytz_and_dateutil_zones_keep_their_arithmetic(moment):
    for back in (through(datetime, moment), read(datetime, encode_untyped(moment, "It"))):
        for days in (0, 1):
            assert (back + timedelta(days)).isoformat() == (moment + timedelta(days)).isoformat()


def test_a_pytz_zone_stays_one_and_the_local_zone_becomes_an_offset(monkeypatch):
    assert (
        through(datetime, NINE.astimezone(pytz.timezone("Asia/Tokyo"))).tzinfo.zone == "Asia/Tokyo"
    )
    for name, value in {"daylight": 1, "timezone": 5 * 3600, "altzone": 4 * 3600}.items():
        monkeypatch.setattr(f"time.{name}", value)
    local = NINE.replace(tzinfo=dateutil.tz.tzlocal())
    assert through(datetime, local).isoformat() == local.isoformat()


def test_a_zone_with_no_name_is_refused():
    class Summer(tzinfo):
        def utcoffset(self, at):
            return None if at is None else timedelta(hours=at.month > 3)

    assert "zoneinfo.ZoneInfo" in refusal(datetime, NINE.replace(tzinfo=Summer()))
    with pytest.raises(PayloadError, match=r"zoneinfo\.ZoneInfo"):
        encode_untyped([NINE.replace(tzinfo=Summer())], "It")


def test_people_and_unannotated_receivers_see_plain_json():
    args = encode_untyped_args([NINE, {"at": NINE}], "f")
    text = NINE.isoformat()
    assert decode_shown(args) == json.loads(brief(args, 200)) == [text, {"at": text}]
    assert UNTYPED.decode(encode_untyped({"at": NINE}, "It")) == {"at": text}
    assert read(str, encode_untyped(NINE, "It")) == text
    assert encodes_as([NINE, {"at": NINE}], args)
    assert not encodes_as([NINE, {"at": NINE + timedelta(1)}], args)


def test_notes_survive_being_reformatted():
    for annotation, value in [(datetime, NINE), (Box[datetime], Box(NINE))]:
        pretty = msgspec.json.format(Serializer(annotation, "It").encode(value))
        assert repr(read(annotation, pretty)) == repr(value)


@pytest.mark.parametrize("key", ["$driftway", "$value"])
def test_the_reserved_keys_are_still_the_users_to_use(key):
    assert through(Any, {key: {"unset": 1}}) == {key: {"unset": 1}}
    assert through(dict[str, datetime], {key: NINE})[key].tzinfo is BERLIN


class Patch(pydantic.BaseModel):
    name: str | None = None
    phone: str | None = None
    serial: float = pydantic.Field(default_factory=random.random)
    next: "list[Patch]" = []


@holders
def test_a_model_keeps_which_fields_were_set_and_the_values_of_the_others(holder):
    annotation, put, take, _ = holder(Patch)
    patch = Patch(name="a", next=[Patch(phone=None)])
    for back in (through(annotation, put(patch)), read(annotation, encode_untyped(put(patch), ""))):
        assert take(back) == patch
        assert take(back).model_dump(exclude_unset=True) == {"name": "a", "next": [{"phone": None}]}


@pytest.mark.parametrize("body", [b"hello", b"abcd", "é".encode(), b"", b"\xff\xfe\xfd", b"\xc3"])
def test_bytes_stay_the_same_between_dataclasses_and_models(body):
    kinds = [make_dataclass("Document", [("a", list[bytes])]), model_of(list[bytes])]
    for writer in kinds:
        for reader in kinds:
            assert read(reader, Serializer(writer, "It").encode(writer(a=[body]))).a == [body]


def test_validators_cannot_refuse_or_alter_what_they_accepted_before():
    today = [1]

    class Booking(pydantic.BaseModel):
        day: int
        days_left: int = 0

        @pydantic.field_validator("day")
        @classmethod
        def is_ahead(cls, day):
            if day < today[0]:
                raise ValueError("too late")
            return day

        @pydantic.model_validator(mode="after")
        def count(self):
            self.days_left = self.day - today[0]
            return self

    serializer, booking = Serializer(list[Booking], "It"), Booking(day=5)
    stored = [serializer.encode([booking]), encode_untyped([booking], "It")]
    today[0] = 9
    for data in stored:
        assert serializer.decode(data) == [booking]
        assert serializer.encode(serializer.decode(data)) == data
    # JSON that these validators have never seen is still theirs to refuse.
    other = model_of(Annotated[int, pydantic.AfterValidator(abs)])
    other = pydantic.create_model("Other", __base__=other, day=(int, 5))
    for data in (b'[{"day":5}]', encode_untyped([other(a=1)], "It")):
        with pytest.raises(PayloadError, match="too late"):
            serializer.decode(data)


def payment_with(limit):
    def within(amount):
        if not 0 < amount <= limit:
            raise ValueError("out of range")
        return amount

    return model_of(Annotated[int, pydantic.AfterValidator(within)])


def test_a_validator_that_reads_no_clock_judges_every_read():
    lax = payment_with(1000)
    assert "out of range" in refusal(lax, lax(a=5).model_copy(update={"a": -5}))
    with pytest.raises(PayloadError, match="out of range"):
        read(payment_with(100), Serializer(lax, "It").encode(lax(a=500)))


CALENDAR = SimpleNamespace(today=1)


def check_ahead(day):
    if day < CALENDAR.today:
        raise ValueError("too late")


@dataclass
class Visit:
    day: int

    def __post_init__(self):
        check_ahead(self.day)


class Trip(pydantic.BaseModel):
    day: int

    @pydantic.model_validator(mode="after")
    def check(self):
        check_ahead(self.day)
        return self


@pytest.mark.parametrize("cls", [Visit, Trip])
def test_a_clock_check_in_a_helper_spares_only_what_it_has_accepted(cls, monkeypatch):
    stored = Serializer(cls, "It").encode(cls(day=5))
    received = read(cls, b'{"day":6}')
    monkeypatch.setattr(CALENDAR, "today", 9)
    expired = read(cls, stored)
    passed_on = through(list[cls], [expired, copy.copy(received), cls(day=10)])
    assert [each.day for each in passed_on] == [5, 6, 10]
    expired.day = 4
    assert "too late" in refusal(cls, expired)
    with pytest.raises(PayloadError, match="too late"):
        read(cls, encode_untyped(expired, "It"))


def test_a_future_date_that_was_assigned_a_past_one_is_refused():
    cls = model_of(pydantic.FutureDatetime)
    value = cls(a=NINE.replace(year=2999)).model_copy(update={"a": NINE.replace(year=1999)})
    assert "in the future" in refusal(cls, value)


@pytest.mark.parametrize("kind", ["bare", "struct", "dict", "union"])
def test_a_post_init_that_reads_the_clock_cannot_refuse_or_alter_what_it_accepted(kind):
    clock = SimpleNamespace(today=1)

    @dataclass
    class Booking:
        day: int
        days_left: int = field(init=False, default=0)

        def __post_init__(self):
            self.days_left = self.day - clock.today
            if self.days_left < 0:
                raise ValueError("too late")

    annotation, put, take, place = HOLDERS[kind](Booking)
    stored = Serializer(annotation, "It").encode(put(Booking(5)))
    for clock.today in (3, 9):
        assert vars(take(read(annotation, stored))) == {"day": 5, "days_left": 4}
    with pytest.raises(PayloadError, match="too late"):
        read(annotation, json.dumps(place({"day": 5})).encode())


def test_a_deque_in_a_model_keeps_its_zones_and_is_refused_if_it_would_lose_its_bound():
    cls = model_of(deque[datetime])
    assert through(cls, cls(a=[NINE])).a[0].tzinfo is BERLIN
    assert "at $.a would come back changed" in refusal(cls, cls(a=deque([NINE], maxlen=2)))


def test_a_future_date_that_has_passed_is_still_read_and_passed_on():
    cls = model_of(pydantic.FutureDatetime)
    back = read(cls, b'{"a":"2020-01-01T00:00:00Z"}')
    assert through(cls, back).a == datetime(2020, 1, 1, tzinfo=UTC)


def test_a_validator_that_undoes_a_serializer_still_runs():
    cents = Annotated[
        int,
        pydantic.AfterValidator(lambda n: n * 100),
        pydantic.PlainSerializer(lambda n: n // 100),
    ]
    cls = model_of(cents)
    assert through(cls, cls(a=2)).a == read(cls, encode_untyped(cls(a=2), "It")).a == 200


@pytest.mark.parametrize(
    ("annotation", "stored", "shown"),
    [
        (datetime, b'"2025-03-29T09:00:00+01:00"', "2025-03-29 09:00:00+01:00"),
        (model_of(bytes), b'{"a":"aGVsbG8="}', "a=b'aGVsbG8='"),
        (Box[bytes], b'{"item":"aGVsbG8=","spares":[]}', "Box(item=b'hello', spares=[])"),
        (Any, b'{"$value":1,"unset":["a"]}', "{'$value': 1, 'unset': ['a']}"),
    ],
)
def test_json_with_no_notes_is_read_as_it_always_was(annotation, stored, shown):
    assert str(read(annotation, stored)) == shown


def test_a_model_stored_with_no_notes_has_its_stored_fields_set():
    assert read(Patch, b'{"name":"a","phone":null}').model_fields_set == {"name", "phone"}


def test_an_attribute_that_is_no_field_is_refused_unless_it_is_rebuilt():
    @dataclass
    class Cart:
        n: int

        def __post_init__(self):
            self.guard, self.log = object(), []

        @functools.cached_property
        def double(self):
            return self.n * 2

    cart = Cart(1)
    assert cart.double == through(Cart, cart).double
    cart.log.append("paid")
    assert "at $.log is not a field" in refusal(Cart, cart)


def test_a_typed_dict_of_unions_keeps_the_order_of_its_keys():
    class Row(TypedDict):
        a: Approved | Rejected
        b: int

    assert list(through(Row, {"b": 1, "a": Approved("a")})) == ["b", "a"]


class Socket:
    pass


@pytest.mark.parametrize(
    "annotation",
    [
        Socket,
        deque[int],
        Counter[str],
        Callable[[int], int],
        type[Point],
        model_of(Iterable[int]),
        list[Socket | None],
        Box[Socket | Approved | Rejected],
        dict[tuple[int, int], str],
        dict[bool, Approved | Rejected],
        list[model_of(Socket | None, arbitrary_types_allowed=True)],
    ],
    ids=str,
)
def test_an_annotation_that_cannot_be_stored_is_refused_before_any_value(annotation):
    with pytest.raises(
        DefinitionError, match=r"^It has a type that cannot be stored: .*\. (Use|Ann)"
    ):
        Serializer(annotation, "It")


def test_an_iterable_arrives_as_a_list():
    assert through(Iterable[Point], [Point(1)]) == [Point(1)]
    assert through(Box[Iterable[int]] | None, Box([1])) == Box([1])


class Vector:
    """Like an array, whose `==` gives no verdict."""

    __hash__ = None

    def __init__(self, items):
        self.items = list(items)

    def __eq__(self, other):
        return Vector(a == b for a, b in zip(self.items, other.items, strict=True))

    def __bool__(self):
        raise ValueError("ambiguous")


class Ratio(Fraction):
    pass


register_converter(Vector, list[int], encode=lambda vector: vector.items, decode=Vector)
register_converter(Ratio, float, encode=float, decode=Ratio)


@pytest.mark.parametrize("kind", ["bare", "dataclass", "struct", "typed dict", "union"])
def test_a_converter_works_at_any_depth(kind):
    annotation, put, take, place = HOLDERS[kind](Vector | str | Point)
    assert json.loads(Serializer(annotation, "It").encode(put(Vector([1, 2])))) == place([1, 2])
    assert take(through(annotation, put(Vector([1, 2])))).items == [1, 2]
    assert take(through(annotation, put("a"))) == "a"


def test_a_converter_works_in_a_model_and_from_a_sender_with_no_annotation():
    cls = model_of(list[Vector | None], arbitrary_types_allowed=True)
    assert through(cls, cls(a=[Vector([1])])).a[0].items == [1]
    assert read(Vector, encode_untyped(Vector([1]), "It")).items == [1]


def test_a_converter_that_loses_something_is_refused():
    assert through(Ratio, Ratio(1, 2)) == Ratio(1, 2)
    assert "Make its converter keep" in refusal(Ratio, Ratio(1, 3))
    assert "is Vector, and would come back as list" in refusal(Any, Vector([1]))


@pytest.mark.parametrize("cls", [Point, datetime, Patch, Counter, "Path"], ids=str)
def test_a_converter_that_would_never_be_used_is_refused(cls):
    with pytest.raises(DefinitionError, match="converter"):
        register_converter(cls, str, encode=str, decode=str)
