from datetime import timedelta

import httpx
import pytest

from examples.orders_api import Fulfil, Order, app, connected

LAMP = {"id": "o-1", "item": "lamp"}


@pytest.fixture
async def http(workflow_env):
    await workflow_env.deploy(Fulfil)
    throwaway = {"search_path": workflow_env.client.settings.namespace}
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop")
    async with connected(app, workflow_env.client, server_settings=throwaway), http:
        yield http


async def pay(http, reference, id="o-1"):
    return (await http.post(f"/orders/{id}/payment", json={"reference": reference})).status_code


async def test_an_order_is_placed_paid_once_and_shipped(http, workflow_env):
    assert (await http.post("/orders", json=LAMP)).status_code == 201
    assert (await http.post("/orders", json=LAMP)).status_code == 409
    assert (await http.get("/orders/o-1")).json()["status"] == "awaiting payment"
    assert await pay(http, "p-1") == 204
    await workflow_env.sleep(0)
    assert [await pay(http, "p-1"), await pay(http, "p-2")] == [204, 409]
    assert (await http.get("/orders/o-1")).json() == LAMP | {"payment": "p-1", "status": "shipped"}
    assert await pay(http, "p-1", id="o-2") == 404


async def test_the_table_and_the_run_never_disagree(http, workflow_env):
    await workflow_env.client.start(Fulfil, Order(id="o-2", item="rug"), id="order-o-2")
    assert (await http.post("/orders", json=LAMP | {"id": "o-2"})).status_code == 409
    assert (await http.get("/orders/o-2")).status_code == 404

    await http.post("/orders", json=LAMP)
    await workflow_env.sleep(timedelta(days=4))
    assert await pay(http, "late") == 409
    assert (await http.get("/orders/o-1")).json() == LAMP | {"payment": None, "status": "expired"}
