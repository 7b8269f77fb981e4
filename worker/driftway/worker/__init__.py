"""The process that takes turns, runs activities and answers queries."""

from driftway.worker.worker import Worker

__all__ = ["Worker"]
