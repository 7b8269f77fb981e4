import json
from datetime import date
from decimal import Decimal
from typing import Literal

import msgspec
import pytest

from driftway.console.handler_forms import HandlerForm
from driftway.definition import define
from driftway.model.contracts import misfit
from driftway.model.errors import UsageError
from driftway.workflow import Workflow, signal


class Line(msgspec.Struct, tag=True, rename="camel"):
    unit_price: Decimal
    tags: list[str] = []


class Till(Workflow):
    @signal
    def add(self, line: Line, day: date | None, mode: Literal["a", 2] = "a", rush: bool = False):
        pass

    @signal
    def add_all(self, lines: list[Line], *codes: int):
        pass

    async def handle(self) -> None:
        pass


CONTRACT = define(Till).contract
PRICE = {"line.unitPrice": " 19.90 "}
LINE = {"type": "Line", "unitPrice": "19.90"}


def submit(name, typed):
    function = CONTRACT.signals[name]
    values = {f"arg.{key}": text for key, text in typed.items()}
    args = msgspec.json.encode(HandlerForm(function, CONTRACT.types).arguments(values))
    assert misfit(CONTRACT, function, msgspec.Raw(args)) is None
    return json.loads(args)


@pytest.mark.parametrize(
    ("name", "typed", "sent"),
    [
        ("add", PRICE, [LINE, None]),
        ("add", {**PRICE, "day": "2031-05-01", "mode": "2"}, [LINE, "2031-05-01", 2]),
        ("add", {**PRICE, "rush": "true"}, [LINE, None, "a", True]),
        ("add", {**PRICE, "line.tags": '[\r\n"x"]'}, [{**LINE, "tags": ["x"]}, None]),
        ("add_all", {"lines": "[]", "codes": "[1, 2]"}, [[], 1, 2]),
    ],
)
def test_a_form_becomes_arguments_that_fit_the_contract(name, typed, sent):
    assert submit(name, typed) == sent


def test_the_example_for_a_json_input_fits_the_contract():
    example = HandlerForm(CONTRACT.signals["add_all"], CONTRACT.types).inputs["arg.lines"].example
    assert submit("add_all", {"lines": example})[0][0]["type"] == "Line"


@pytest.mark.parametrize(
    ("name", "typed", "problem"),
    [
        ("add", {}, "line.unitPrice is empty"),
        ("add", {**PRICE, "line.tags": "x"}, "line.tags is not JSON"),
        ("add_all", {"lines": "[]", "codes": "1"}, "codes takes a list"),
    ],
)
def test_a_bad_input_is_named(name, typed, problem):
    with pytest.raises(UsageError, match=problem):
        submit(name, typed)
