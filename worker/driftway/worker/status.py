"""Where a worker session stands in its life cycle."""

import asyncio


class SessionStatus:
    """The life-cycle flags of a session. Its parts read them, and change them by these methods."""

    __slots__ = ("draining", "ended", "marker_retired")

    def __init__(self) -> None:
        self.draining = False
        """The worker is shutting down. It finishes the work that it has, and takes no more."""
        self.marker_retired = False
        """The worker's own compatibility marker is retired, so it gives that to no new run."""
        self.ended = asyncio.Event()
        """Set when the lease is lost or the drain is over. Postgres fences out later writes."""

    def start_draining(self) -> None:
        self.draining = True

    def set_marker_retired(self, retired: bool) -> None:
        self.marker_retired = retired

    def end(self) -> None:
        self.ended.set()
