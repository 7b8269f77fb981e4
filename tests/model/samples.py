"""Types that users really write, and two ways of sending a value through them."""

import enum
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID

import msgspec
import pydantic
import pytest

from driftway.model.errors import PayloadError
from driftway.model.payloads.serializer import Serializer

T = TypeVar("T")


def through(annotation, value):
    """The value as another process would read it."""
    return Serializer(annotation, "It").decode(Serializer(annotation, "It").encode(value))


def refusal(annotation, value):
    with pytest.raises(PayloadError) as caught:
        Serializer(annotation, "It").encode(value)
    message = str(caught.value)
    assert message.startswith("It")
    assert message.isprintable()
    return message


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclass(frozen=True)
class Point:
    x: int
    y: int = 0


@dataclass(frozen=True)
class Point3(Point):
    z: int = 0


@dataclass
class Order:
    id: UUID
    total: Decimal
    placed: datetime
    colour: Colour
    points: list[Point] = field(default_factory=list)
    weight: float | None = None


class Slot(msgspec.Struct, frozen=True, rename="camel"):
    room_name: str
    seats: int = 1


class Paid(msgspec.Struct, tag=True):
    amount: int


class Refunded(msgspec.Struct, tag=True):
    amount: int


class Row(TypedDict):
    name: str
    at: NotRequired[datetime]


class Pair(NamedTuple):
    left: int
    right: str = ""


class User(pydantic.BaseModel):
    name: str
    joined: datetime | None = None
    score: float | None = None


class Admin(User):
    rights: list[str] = []


class Team(pydantic.BaseModel):
    lead: User
    budget: Decimal


@dataclass
class Approved:
    by: str


@dataclass
class Rejected:
    by: str
    reason: str


@dataclass
class Cat:
    name: str
    kind: Literal["cat"] = "cat"


@dataclass
class Dog:
    name: str
    kind: Literal["dog"] = "dog"


@dataclass
class Review:
    decision: Approved | Rejected
    reviewer: User | Team | str | None = None
    earlier: "list[Review]" = field(default_factory=list)


@dataclass
class Box(Generic[T]):
    item: T
    spares: list[T] = field(default_factory=list)
