"""Random annotations and values: each comes back equal, or is refused."""

from dataclasses import make_dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

import msgspec
import pydantic
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from driftway.model.errors import DefinitionError, PayloadError
from tests.model.samples import Approved, Colour, Level, Point, Point3, Rejected, User, through

quick = settings(
    max_examples=150, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

text = st.text(st.sampled_from('a1 "\\\0\né😀'), max_size=4)
zones = st.sampled_from([None, UTC, timezone(-timedelta(hours=3, minutes=30))])
SOUND = [
    (bool, st.booleans()),
    (int, st.integers() | st.integers(-(10**60), 10**60)),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (str, text),
    (bytes, st.binary(max_size=4)),
    (Decimal, st.decimals(allow_nan=False)),
    (UUID, st.uuids()),
    (datetime, st.datetimes(timezones=zones).map(lambda at: at.replace(fold=0))),
    (date, st.dates()),
    (timedelta, st.timedeltas()),
    (Colour, st.sampled_from(Colour)),
    (Level, st.sampled_from(Level)),
    (Point, st.builds(Point, st.integers())),
    (User, st.builds(User, name=text)),
    (Approved | Rejected, st.builds(Approved, text) | st.builds(Rejected, text, text)),
]
RISKY = [
    (float, st.sampled_from([float("nan"), float("inf"), 2**53 + 1])),
    (str, st.sampled_from(["\ud800", "red", "1", "2026-01-01", "AA=="])),
    (Point, st.builds(Point3, st.integers())),
    *((Any, values) for _, values in SOUND),
]


@st.composite
def typed(draw, risky, depth=3):
    """An annotation and a value. If `risky`, the value may be one that cannot be kept."""
    shapes = ["leaf", "list", "dict", "tuple", "optional", "dataclass", "struct", "named", "row"]
    shapes += ["union", "union", "model", "keys"] if risky else []
    shape = draw(st.sampled_from(shapes)) if depth else "leaf"
    if shape == "leaf":
        annotation, values = draw(st.sampled_from(SOUND + RISKY if risky else SOUND))
        return annotation, draw(values)
    inner, value = draw(typed(risky, depth - 1))
    other, second = draw(typed(risky, 0))
    fields = [("a", inner), ("b", other)]
    match shape:
        case "list":
            return list[inner], [value] * draw(st.integers(0, 2))
        case "dict":
            return dict[str, inner], {draw(text): value}
        case "keys" if not isinstance(second, User | Approved | Rejected):
            return dict[other, inner], {second: value}
        case "tuple" | "keys":
            return tuple[inner, other], (value, second)
        case "optional":
            return inner | None, draw(st.sampled_from([value, None]))
        case "union":
            return inner | other, value
        case "row":
            return TypedDict("Made", dict(fields)), {"a": value, "b": second}
        case "model":
            cls = pydantic.create_model("Made", a=(Any, ...), b=(other, ...))
            return cls, cls.model_construct(a=value, b=second)
    make = {"dataclass": make_dataclass, "struct": msgspec.defstruct, "named": NamedTuple}[shape]
    cls = make("Made", fields)
    return cls, cls(value, second)


@seed(1)
@quick
@given(typed(risky=False))
def test_a_value_of_its_annotated_type_is_never_refused_or_changed(case):
    annotation, value = case
    assert through(annotation, value) == value


@seed(2)
@quick
@given(typed(risky=True))
def test_any_value_comes_back_equal_or_is_refused_in_one_line(case):
    annotation, value = case
    try:
        back = through(annotation, value)
    except (PayloadError, DefinitionError) as error:
        assert str(error).isprintable()
    else:
        assert back == value
