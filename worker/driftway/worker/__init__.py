"""The process that takes turns, runs activities and answers queries."""

from driftway.worker.asgi import worker_lifespan
from driftway.worker.worker import Worker

__all__ = ["Worker", "worker_lifespan"]
