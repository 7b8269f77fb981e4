"""The deterministic event loop, and the lifetime of the tasks and generators that run on it."""
