"""A user's code, for mypy. A line that ends in `wrong` must be refused, and no other."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from typing import assert_type

from driftway.client import Client, Run, SyncClient, SyncRun
from driftway.testing import WorkflowEnvironment, replay
from driftway.worker import Worker, worker_lifespan
from driftway.workflow import (
    Retry,
    Saga,
    Workflow,
    activity,
    cancel_run,
    child,
    query,
    side_effect,
    signal,
    signal_run,
    update,
)


@dataclass
class Item:
    name: str


@activity
async def price(item: Item, count: int = 1) -> int:
    return count


@activity(retry=Retry(max_attempts=3), timeout=timedelta(minutes=1))
def label(item: Item) -> str:
    return item.name


class Cart(Workflow):
    @signal
    def put(self, item: Item) -> None: ...

    @signal(name="put-later")
    async def put_later(self, item: Item) -> None: ...

    @query
    def count(self, name: str) -> int:
        return 0

    @update
    def add(self, item: Item) -> int:
        return 1

    @add.validator
    def check_add(self, item: Item) -> None: ...

    @update(name="relabel")
    async def rename(self, item: Item) -> str:
        return await label(item)

    async def handle(self, owner: str, limit: int) -> list[Item]:
        return []


ITEM = Item("rope")


def text(value: str) -> None: ...


@activity(stub=True, queue="risk")
async def score(name: str) -> int:
    raise NotImplementedError


class Screen(Workflow, stub=True, queue="risk"):
    async def handle(self, name: str) -> bool:
        raise NotImplementedError


async def other_services(run: Run[None], blocking: SyncRun[None]) -> None:
    assert_type(await score("me"), int)
    assert_type(await child(Screen, "me"), bool)
    await signal_run(child(Cart, "me", 3), Cart.put, ITEM)
    await signal_run("cart", "put", 1)
    await cancel_run("cart", reason="No longer wanted")
    assert_type(await (await run.start_update(Cart.rename, ITEM)).result(), str)
    assert_type(await run.get_update("id", Cart.add).result(), int)
    assert_type(blocking.start_update(Cart.add, ITEM).result(), int)
    await signal_run("cart", Cart.put, "rope")  # wrong
    await cancel_run(7)  # wrong
    await run.start_update(Cart.add, "rope")  # wrong


async def activity_calls() -> None:
    assert_type(await price(ITEM), int)
    assert_type(await price(ITEM, count=2), int)
    assert_type(await label(ITEM), str)
    assert_type(await price.options(queue="slow", timeout=5)(ITEM), int)
    assert_type(side_effect(lambda: 1), int)
    await price("rope")  # wrong
    await price()  # wrong
    await price(ITEM, cuont=2)  # wrong
    await label(1)  # wrong
    await price.options(timeout=5)("rope")  # wrong
    price.options(timeout="5")  # wrong
    price.options(timout=5)  # wrong
    text(await price(ITEM))  # wrong


async def activity_calls_under_asyncio() -> None:
    assert_type(await asyncio.gather(price(ITEM), label(ITEM)), tuple[int, str])
    assert_type(await asyncio.wait_for(price(ITEM), 5), int)
    done, _ = await asyncio.wait([price(ITEM), price(ITEM, 2)])
    assert_type(done.pop().result(), int)
    text(done.pop().result())  # wrong
    await asyncio.wait([price("rope")])  # wrong
    async with asyncio.TaskGroup() as group:
        task = group.create_task(price(ITEM))
        group.create_task(price("rope"))  # wrong
    assert_type(task.result(), int)
    text(task.result())  # wrong


async def children() -> None:
    assert_type(await child(Cart, "me", 3, id="cart", on_parent_close="abandon"), list[Item])
    await child("Cart", "anything")
    await child(Cart, 3, "me")  # wrong
    await child(Cart, "me")  # wrong
    await child(Cart, "me", 3, on_parent_close="forget")  # wrong
    text(await child(Cart, "me", 3))  # wrong


def undo_steps(saga: Saga) -> None:
    saga.undo(price, ITEM, count=2)
    saga.undo(label.options(timeout=5), ITEM)
    saga.undo(price, "rope")  # wrong
    saga.undo(price)  # wrong
    saga.undo(price(ITEM))  # wrong


async def starts(client: Client) -> None:
    run = await client.start(Cart, "me", 3, id="cart", timeout=timedelta(days=1))
    assert_type(run, Run[list[Item]])
    assert_type(await run.result(), list[Item])
    assert_type(await client.run("cart", Cart).result(), list[Item])
    assert_type(await client.signal_with_start(Cart, "me", 3, signal=Cart.put), Run[list[Item]])
    await client.start("Cart", "anything")
    await client.start(Cart, 3, "me")  # wrong
    await client.start(Cart, "me")  # wrong
    await client.start(Cart, "me", 3, 4)  # wrong
    await client.start(Cart, "me", 3, id=7)  # wrong
    await client.signal_with_start(Cart, 3, "me", signal=Cart.put)  # wrong
    text(await run.result())  # wrong
    text(await client.run("cart", Cart).result())  # wrong


async def messages(run: Run[list[Item]]) -> None:
    await run.signal(Cart.put, ITEM, message_id="m-1")
    await run.signal(Cart.put_later, ITEM)
    await run.signal("put", "anything")
    assert_type(await run.query(Cart.count, "rope"), int)
    assert_type(await run.update(Cart.add, ITEM), int)
    assert_type(await run.update(Cart.rename, ITEM, timeout=5), str)
    await run.signal(Cart.put, "rope")  # wrong
    await run.signal(Cart.put_later)  # wrong
    await run.query(Cart.count, ITEM)  # wrong
    await run.update(Cart.add, "rope")  # wrong
    await run.update(Cart.rename, "rope")  # wrong
    text(await run.query(Cart.count, "rope"))  # wrong
    text(await run.update(Cart.add, ITEM))  # wrong


def blocking_calls(client: SyncClient) -> None:
    run = client.start(Cart, "me", 3, id="cart")
    assert_type(run, SyncRun[list[Item]])
    assert_type(run.result(), list[Item])
    assert_type(client.run("cart", Cart).result(), list[Item])
    assert_type(run.query(Cart.count, "rope"), int)
    assert_type(run.update(Cart.add, ITEM), int)
    assert_type(run.update(Cart.rename, ITEM), str)
    assert_type(run.describe().id, str)
    assert_type(client.list(status="running")[0].id, str)
    run.signal(Cart.put, ITEM)
    run.cancel("No longer wanted")
    client.start(Cart, 3, "me")  # wrong
    run.signal(Cart.put, "rope")  # wrong
    run.query(Cart.count, ITEM)  # wrong
    run.update(Cart.add, "rope")  # wrong
    run.cancel(7)  # wrong
    client.list(limit="7")  # wrong
    text(run.result())  # wrong
    text(run.query(Cart.count, "rope"))  # wrong
    text(run.update(Cart.add, ITEM))  # wrong


async def plain_tasks(client: Client, sync: SyncClient) -> None:
    assert_type(await client.start(price, ITEM), Run[int])
    assert_type(await client.start(price.options(timeout=5), ITEM, 2, delay=60), Run[int])
    assert_type(client.run("priced", price), Run[int])
    assert_type(sync.start(label, ITEM), SyncRun[str])
    await client.schedules.create("labels", label, ITEM, every=60)
    await client.start(price, "rope")  # wrong
    sync.start(label)  # wrong
    sync.schedules.create("labels", label, 7, every=60)  # wrong


async def serving() -> None:
    async with Worker(Cart, price), WorkflowEnvironment(Cart, replace={price: len}) as env:
        assert_type(env.client, Client)
    assert_type(replay("histories", Cart), int)
    Worker(Item)  # wrong
    worker_lifespan(Cart, drain=10)
    worker_lifespan(Cart, drian=10)  # wrong
