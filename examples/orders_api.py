"""A FastAPI service that saves an order and starts its run in one transaction.

Run one order from start to finish:

    python examples/orders_api.py

Or run `dw dev examples/orders_api.py`, and in another terminal in the same folder:

    uvicorn --app-dir examples orders_api:app
    curl localhost:8000/orders --json '{"id": "o-1", "item": "lamp"}'
    curl localhost:8000/orders/o-1/payment --json '{"reference": "pay-81"}'
    curl localhost:8000/orders/o-1

The table `orders` is in Driftway's database, since a transaction cannot span two databases.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Annotated, Any

import asyncpg
from fastapi import FastAPI, HTTPException, Path, Request
from pydantic import BaseModel, Field

from driftway.client import AlreadyStartedError, Client, RunClosedError
from driftway.workflow import Workflow, activity, query, signal, wait_condition

TIME_TO_PAY = timedelta(days=3)
NAME = r"^[A-Za-z0-9_-]{1,64}$"
TABLE = "CREATE TABLE IF NOT EXISTS orders (id text PRIMARY KEY, item text NOT NULL, payment text)"

OrderId = Annotated[str, Path(pattern=NAME)]


class Order(BaseModel):
    id: str = Field(pattern=NAME)
    item: str = Field(pattern=r"^[^\x00]{1,200}$")


class Payment(BaseModel):
    reference: str = Field(pattern=NAME)


@activity
async def ship(order: Order) -> None:
    print(f"Shipped a {order.item}")


class Fulfil(Workflow):
    def __init__(self) -> None:
        self.paid = False
        self.stage = "awaiting payment"

    @signal
    def pay(self) -> None:
        self.paid = True

    @query
    def status(self) -> str:
        return self.stage

    async def handle(self, order: Order) -> str:
        try:
            await wait_condition(lambda: self.paid, timeout=TIME_TO_PAY)
        except TimeoutError:
            self.stage = "expired"
        else:
            self.stage = "shipping"
            await ship(order)
            self.stage = "shipped"
        return self.stage


@asynccontextmanager
async def connected(app: FastAPI, client: Client, **pool_options: Any) -> AsyncIterator[None]:
    url = client.settings.database_url
    async with asyncpg.create_pool(url, min_size=1, **pool_options) as pool:
        await pool.execute(TABLE)
        app.state.client, app.state.pool = client, pool
        yield


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with Client() as client, connected(app, client):
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=201)
async def place(order: Order, request: Request) -> Order:
    client: Client = request.app.state.client
    try:
        async with request.app.state.pool.acquire() as connection, connection.transaction():
            await connection.execute("INSERT INTO orders VALUES ($1, $2)", order.id, order.item)
            await client.start(Fulfil, order, id=f"order-{order.id}", connection=connection)
    except (asyncpg.UniqueViolationError, AlreadyStartedError):
        raise HTTPException(409, "An order already has this id.") from None
    return order


@app.post("/orders/{id}/payment", status_code=204)
async def pay(id: OrderId, payment: Payment, request: Request) -> None:
    client: Client = request.app.state.client
    async with request.app.state.pool.acquire() as connection, connection.transaction():
        found = await connection.fetchrow("SELECT payment FROM orders WHERE id = $1 FOR UPDATE", id)
        if found is None:
            raise HTTPException(404, "No order has this id.")
        if found["payment"] not in (None, payment.reference):
            raise HTTPException(409, "The order has another payment.")
        await connection.execute(
            "UPDATE orders SET payment = $2 WHERE id = $1", id, payment.reference
        )
        try:
            # Signal last, since it locks the run until commit. The id deduplicates retries.
            await client.run(f"order-{id}").signal(
                Fulfil.pay, message_id=payment.reference, connection=connection
            )
        except RunClosedError:
            raise HTTPException(409, "The order has closed.") from None


@app.get("/orders/{id}")
async def status(id: OrderId, request: Request) -> dict[str, str | None]:
    client: Client = request.app.state.client
    found = await request.app.state.pool.fetchrow("SELECT * FROM orders WHERE id = $1", id)
    if found is None:
        raise HTTPException(404, "No order has this id.")
    return {**found, "status": await client.run(f"order-{id}").query(Fulfil.status)}


async def main() -> None:
    import httpx

    from driftway.testing import WorkflowEnvironment

    async with WorkflowEnvironment(Fulfil) as env:
        # Create the table in the temporary schema, so that it is dropped with the schema.
        throwaway = {"search_path": env.client.settings.namespace}
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop")
        async with connected(app, env.client, server_settings=throwaway), http:
            await http.post("/orders", json={"id": "o-1", "item": "lamp"})
            await http.post("/orders/o-1/payment", json={"reference": "pay-81"})
            await env.sleep(0)
            print("The order is", (await http.get("/orders/o-1")).json()["status"])


if __name__ == "__main__":
    asyncio.run(main())
