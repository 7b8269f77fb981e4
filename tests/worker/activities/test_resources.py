import asyncio
import types
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from driftway.client import RunBlockedError, UsageError
from driftway.definition import App
from driftway.model.errors import DefinitionError
from driftway.testing import WorkflowEnvironment
from driftway.workflow import Workflow, activity, current_activity, lifespan

EVENTS = []


@dataclass(slots=True)
class Ledger:
    currency: str

    @activity
    def book(self, amount: int) -> str:
        return f"{amount} {self.currency}"


class Mailer:
    def __init__(self, sender):
        self.sender = sender

    def signature(self):
        with Path(__file__).open():  # It would be a hazard if it were workflow code.
            return self.sender

    @activity
    async def send(self, to: str) -> str:
        return f"{self.signature()} to {to}"


@dataclass
class Deps:
    region: str
    ledger: Ledger


mailer = Mailer("shop")


@lifespan
async def resources() -> AsyncIterator[Deps]:
    EVENTS.append("opened")
    yield Deps("eu", Ledger("EUR"))
    EVENTS.append("closed")


@activity
async def region() -> str:
    assert current_activity().deps is resources.get()
    return resources.get().region


@activity
async def own_status() -> str:
    this = current_activity()
    return (await this.client.run(this.workflow_id).describe()).status


@activity
def own_status_from_a_thread() -> str:
    this = current_activity()
    assert this.client is this.sync_client
    return this.sync_client.run(this.workflow_id).describe().status


class Order(Workflow):
    async def handle(self) -> list[str]:
        return [
            await region(),
            await region.options(queue="other")(),
            await Ledger.book(3),
            await mailer.send.options(timeout=60)("ann"),
            await own_status(),
            await own_status_from_a_thread(),
        ]


class SendsFromItsOwnMailer(Workflow):
    async def handle(self) -> str:
        return await type(mailer)("mine").send("ann")


async def test_activities_share_resources_that_open_once_and_that_a_test_can_replace(
    shared_servers,
):
    EVENTS.clear()
    async with WorkflowEnvironment(Order, servers=shared_servers) as env:
        result = await (await env.client.start(Order)).result()
        assert result == ["eu", "eu", "3 EUR", "shop to ann", "running", "running"]
        assert EVENTS == ["opened"]

        await env.deploy(Order, Mailer("test").send, deps=Deps("us", Ledger("USD")))
        result = await (await env.client.start(Order)).result()
        assert result[:4] == ["us", "us", "3 USD", "test to ann"]

        await env.deploy(SendsFromItsOwnMailer, mailer.send, deps=None)
        with pytest.raises(RunBlockedError, match=r"does not serve.*Mailer\.send"):
            await (await env.client.start(SendsFromItsOwnMailer)).result()

        with pytest.raises(DefinitionError, match=r"book is a method of Ledger.*has none"):
            await env.deploy(Order, deps=None)
    assert EVENTS == ["opened", "closed"]


async def test_a_direct_call_gets_overridden_resources_or_an_error():
    with resources.override(Deps("test", Ledger("GBP"))):
        assert await asyncio.gather(region(), Ledger.book(1)) == ["test", "1 GBP"]
    assert await Mailer("me").send("you") == "me to you"
    with pytest.raises(UsageError, match="called directly"):
        await region()
    with pytest.raises(UsageError, match="has no client"):
        await own_status()


async def test_a_function_that_is_only_kept_in_a_class_is_not_bound():
    class Steps:
        @activity
        async def double(number: int) -> int:
            return number * 2

    assert await Steps().double(2) == 4


def test_an_ambiguous_app_is_refused():
    @lifespan
    async def other():
        yield

    module = types.ModuleType("shop")
    module.region, module.other = region, other
    with pytest.raises(DefinitionError, match="one @lifespan"):
        App.of(module)
    assert App.of(module, other).lifespan is other
    passed_in = Mailer("test").send
    assert App.of(Order, passed_in).activities["send"] is passed_in
    with pytest.raises(DefinitionError, match="two instances"):
        App.of(Mailer("a").send, Mailer("b").send)
    with pytest.raises(DefinitionError, match=r"instance\.send"):
        App.of(Mailer("a"))


def test_a_lifespan_must_be_an_async_generator_with_no_parameters():
    async def needs_an_app(app):
        yield

    with pytest.raises(DefinitionError, match="async generator"):
        lifespan(lambda: None)
    with pytest.raises(DefinitionError, match="Remove its parameters"):
        lifespan(needs_an_app)
