"""Celery's app, with Redis as its broker and its result backend, set up for speed.

It keeps early acknowledgement, which is the default and the faster choice, though a task is then
lost if its worker dies. Events, gossip and remote control are off.
"""

import os

from celery import Celery

from benchmarks.engine import Order, count_up

SOCKET_VARIABLE = "BENCHMARK_REDIS_SOCKET"


def app_on(socket: str) -> Celery:
    url = f"redis+socket://{socket}"
    made = Celery("benchmark", broker=url, backend=url)
    made.conf.update(
        worker_prefetch_multiplier=0,  # No limit, so that the worker never waits to ask for more.
        worker_enable_remote_control=False,
        worker_disable_rate_limits=True,
        worker_send_task_events=False,
    )

    @made.task(name="step", shared=False)
    def step(order: Order) -> Order:
        return count_up(order)

    return made


if SOCKET_VARIABLE in os.environ:
    app = app_on(os.environ[SOCKET_VARIABLE])
