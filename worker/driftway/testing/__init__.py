"""Testing workflows: on the real engine with time skipped, or against exported histories."""

from driftway.testing.environment import WorkflowEnvironment
from driftway.testing.replaying import replay

__all__ = ["WorkflowEnvironment", "replay"]
