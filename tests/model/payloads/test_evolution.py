"""History outlives the classes that wrote it."""

from dataclasses import field, make_dataclass
from typing import Literal

import msgspec
import pydantic
import pytest

from driftway.model.errors import PayloadError
from driftway.model.payloads.serializer import Serializer
from tests.model.samples import Approved, Point, Rejected


def a_dataclass(name, *fields):
    return make_dataclass(name, [(*f[:2], *(field(default=d) for d in f[2:])) for f in fields])


def a_struct(name, *fields):
    return msgspec.defstruct(name, fields)


def a_model(name, *fields):
    return pydantic.create_model(name, **{f[0]: (*f[1:], ...)[:2] for f in fields})


kinds = pytest.mark.parametrize("make", [a_dataclass, a_struct, a_model])
ID, NOTE = ("id", int), ("note", str)


def reread(value, now, was=None):
    return Serializer(now, "It").decode(Serializer(was or type(value), "It").encode(value))


@kinds
@pytest.mark.parametrize("remake", [a_dataclass, a_struct, a_model])
def test_a_class_may_move_be_renamed_and_change_kind(make, remake):
    old, new = make("Order", ID, NOTE), remake("Purchase", NOTE, ID)
    new.__module__ = "shop.moved"
    assert reread(old(id=1, note="a"), new) == new(id=1, note="a")


@kinds
def test_a_class_may_gain_a_field_with_a_default_and_be_rolled_back(make):
    old, new = make("Order", ID), make("Order", ID, (*NOTE, "none"))
    assert reread(old(id=1), new) == new(id=1, note="none")
    assert reread(new(id=1, note="a"), old) == old(id=1)


@kinds
def test_a_changed_default_does_not_reach_stored_values(make):
    old, new = make("Order", (*NOTE, "old")), make("Order", (*NOTE, "new"))
    assert reread(old(), new).note == "old"


@kinds
def test_a_new_required_field_is_named(make):
    with pytest.raises(PayloadError, match=r"^It does not fit its annotation: .*note"):
        reread(make("Order", ID)(id=1), make("Order", ID, NOTE))


@kinds
def test_a_type_may_widen(make):
    new = make("Order", ("id", int | str | None))
    assert reread(make("Order", ID)(id=1), new | Point | None) == new(id=1)


@kinds
def test_a_member_of_a_union_may_gain_a_field_and_stay_itself(make):
    grown = make("Rejected", ("by", str), ("reason", str), ("final", bool, True))
    back = reread(Rejected("a", "late"), Approved | grown, was=Approved | Rejected)
    assert back == grown(by="a", reason="late")


@kinds
def test_a_kind_field_keeps_members_apart_however_alike_they_grow(make):
    cat = make("Cat", ID, NOTE, ("kind", Literal["cat"], "cat"))
    dog = make("Dog", ID, NOTE, ("kind", Literal["dog"], "dog"))
    smaller = make("Cat", ID, ("kind", Literal["cat"], "cat"))
    assert reread(cat(id=1, note="a"), dog | smaller) == smaller(id=1)


def test_a_stored_value_that_two_members_now_fit_equally_is_not_guessed_at():
    with pytest.raises(PayloadError, match="look the same"):
        reread(Approved("a"), Approved | a_dataclass("Signed", ("by", str)))
