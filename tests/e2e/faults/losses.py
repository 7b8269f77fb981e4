"""The times at which a primary accepted writes that its successor may never have received."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class Window:
    start: float
    end: float = math.inf


class Losses:
    """Empty unless replication is asynchronous. Nothing outside these windows may be lost."""

    def __init__(self):
        self.windows = []

    def begin(self, at):
        self.windows.append(window := Window(at))
        return window

    def cover(self, at):
        return any(window.start <= at <= window.end for window in self.windows)

    def overlap(self, start, end):
        return any(window.start <= end and start <= window.end for window in self.windows)
