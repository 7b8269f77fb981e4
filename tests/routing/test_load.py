"""Large messages and many queues stay within what Redis allows."""

import asyncio
import time

import pytest

from driftway.client import Client, UsageError
from driftway.routing import channels, keys
from driftway.routing.connection import REPLY_SECONDS, RedisConnection, RedisServer
from driftway.routing.listener import Listener
from driftway.routing.messages import QueryResponse, ResultPush, encode
from driftway.routing.publisher import Publisher
from driftway.store.results import ResultReady
from tests.routing.support import Echo, Greet, greet
from tests.space import until

pytestmark = pytest.mark.anyio


async def test_large_queries_and_answers_arrive_and_leave_nothing_in_redis(space, client):
    text = "é" * 200_000
    async with space.worker(Echo):
        run = await client.start(Echo)
        asked = [run.query(Echo.repeat, f"{n}{text}", 2, timeout=30) for n in range(5)]
        assert await asyncio.gather(*asked) == [f"{n}{text}" * 2 for n in range(5)]
    with space.redis() as server:
        assert server.keys(keys.large_message(space.namespace, "*")) == []


async def test_a_burst_of_results_and_answers_is_not_published_whole(space):
    server, received = RedisServer(space.client().settings), []
    listener = Listener(server, "me", received.append, lambda: None)
    listening = asyncio.create_task(listener.run())
    await listener.first_attempt.wait()
    publisher, body = Publisher(server), encode("x" * 60_000)
    for n in range(50):
        publisher.notify(ResultReady(client="me", run=str(n), message_id=None), body.decode())
        publisher.answer("me", QueryResponse(str(n), "result", body))
    await until(lambda: len(received) == 100)
    await publisher.close()
    listening.cancel()
    await asyncio.wait([listening])
    bodies = [message.body for message in received if type(message) is ResultPush]
    assert bodies[0] == body.decode()
    assert bodies.count(None) > 25


async def test_a_subscriber_of_the_previous_release_gets_a_large_message_directly(space):
    data = encode("x" * 500_000)
    with space.redis() as server, server.pubsub() as old:
        old.subscribe(f"{space.namespace}:to:old")
        assert old.get_message(timeout=30)["type"] == "subscribe"
        async with RedisConnection(RedisServer(space.client().settings)) as connection:
            assert await channels.send(connection, "old", data, stored=True)
            assert not await channels.send(connection, "nobody", data, stored=True)
        assert old.get_message(timeout=30)["data"] == data
        assert server.keys(f"{space.namespace}:*") == []


@pytest.mark.parametrize("own_slots", [False, pytest.param(True, marks=pytest.mark.long)])
async def test_a_worker_with_many_queues_holds_few_connections(space, client, own_slots):
    queues = [f"q{n}" for n in range(30)]
    url = space.servers.redis_url
    options = {
        "queues": queues,
        "queue_slots": dict.fromkeys(queues, 1) if own_slots else None,
        "redis_url": f"{url}{'&' if '?' in url else '?'}client_name={space.namespace}",
    }
    with space.redis() as server:

        def connections():
            return sum(each["name"] == space.namespace for each in server.client_list())

        def entries(queue):
            [group] = server.xinfo_groups(keys.stream(space.namespace, queue, "tasks", ""))
            return group["entries-read"]

        async with space.worker(Greet), space.worker(greet, **options):
            await until(lambda: server.exists(keys.stream(space.namespace, "q29", "tasks", "")))
            assert connections() <= 7
            for total in (1, 2):
                runs = [await client.start(Greet, queue) for queue in queues[::6]]
                assert [await run.result() for run in runs] == ["hello"] * 5
                await until(lambda total=total: all(entries(q) == total for q in queues[::6]))
                await until(lambda: connections() <= 7)


@pytest.mark.parametrize(
    ("rest", "advice"),
    [
        *((rest, "host:port/service") for rest in ("", "/", "/main/one")),
        ("/main?no_such_option=1", "'no_such_option'"),
    ],
)
def test_a_malformed_sentinel_url_is_refused_without_its_password(space, rest, advice):
    url = f"redis+sentinel://:secret@127.0.0.1:1{rest}"
    with pytest.raises(UsageError, match=advice) as refusal:
        RedisConnection(RedisServer(Client(**space.options | {"redis_url": url}).settings))
    assert "secret" not in str(refusal.value)


@pytest.mark.long
async def test_a_request_survives_an_event_loop_that_is_blocked_past_its_timeout(space):
    async with RedisConnection(RedisServer(space.client().settings)) as connection:
        await connection.open()
        asyncio.get_running_loop().call_soon(time.sleep, REPLY_SECONDS + 0.5)
        assert await connection.request([("PING",)]) == [b"PONG"]
