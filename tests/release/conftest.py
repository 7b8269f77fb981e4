import importlib.util
import itertools
import sys
import textwrap

import pytest

from driftway.release import Rollouts

SHOP = """\
import asyncio
from dataclasses import dataclass
from driftway.workflow import *

@dataclass
class Decision:
    approved: bool
    {field}

@activity
async def validate() -> None: ...

@activity
async def charge(cents: int) -> {receipt}:
    return cents

class Order(Workflow):
    def __init__(self):
        self.notes, self.decisions = [], []

    @signal
    def note(self, number: int) -> None:
        self.notes.append(number)

    @signal
    def decide(self, decision: Decision) -> None:
        self.decisions.append(decision)

    @query
    def seen(self) -> list[int]:
        return self.notes

    async def handle(self, big: bool = False) -> list[int]:
        {first}
        await charge.options(queue={queue})({cents})
        await wait_condition(lambda: self.decisions, {wait})
        {later}
        return self.notes
"""
USUAL = {
    "field": "",
    "receipt": "int",
    "first": "pass",
    "queue": None,
    "cents": 100,
    "wait": 3600,
    "later": "pass",
}
_numbers = itertools.count()


@pytest.fixture
def load(tmp_path):
    """Import source as a new module, which is also saved where `dw` finds it."""
    names = []

    def load(source):
        names.append(f"shop{next(_numbers)}")
        file = tmp_path / f"{names[-1]}.py"
        file.write_text(textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location(names[-1], file)
        module = sys.modules[names[-1]] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    yield load
    for name in names:
        del sys.modules[name]


@pytest.fixture
def build(load):
    """Returns a function that builds the shop app, with some of its parts changed."""
    return lambda **parts: load(SHOP.format(**USUAL | parts))


@pytest.fixture
def rollouts(client):
    return Rollouts(client, operator="release-bot")
