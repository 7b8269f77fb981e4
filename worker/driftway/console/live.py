"""Pace the pages that refresh themselves, so that open tabs cost Postgres little."""

import time
from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from typing import Final, NamedTuple

from starlette.responses import Response

TAB_HEADER: Final = "driftway-tab"
"""console.js sends it with each refresh. Its value identifies one open page."""
REFRESHING: ContextVar[bool] = ContextVar("refreshing", default=False)
"""Whether the current request comes from a page that refreshes itself."""

PAUSE_FACTOR: Final = 25
"""All open pages together are being rendered for at most one part in this many of the time."""
_LONGEST_PAUSE_SECONDS = 120
_CLOSED_AFTER_SECONDS = 10


class _Tab(NamedTuple):
    seen_at: float
    due_at: float
    seconds: float
    """How long its last refresh took."""
    state: Hashable


class LivePages:
    """Decides when each open page is rendered again. `Site` owns it, and every refresh passes it.

    Pages ask every two seconds. One that is not due gets status 204. A page that is slow to render
    therefore delays only itself.
    """

    def __init__(self) -> None:
        self._tabs: dict[str, _Tab] = {}

    async def refresh(
        self, id: str, state: Hashable, show: Callable[[], Awaitable[Response]]
    ) -> Response:
        """Render the page if it is due, or at once if its `state` has changed."""
        now = time.monotonic()
        tab = self._tabs.get(id)
        if tab is not None and tab.state == state and now < tab.due_at:
            self._tabs[id] = tab._replace(seen_at=now)
            return Response(status_code=204)
        token = REFRESHING.set(True)
        try:
            response = await show()
        finally:
            REFRESHING.reset(token)
        ended = time.monotonic()
        self._tabs = {
            other: each
            for other, each in self._tabs.items()
            if each.seen_at > ended - _CLOSED_AFTER_SECONDS and other != id
        }
        # The quicker of two, so that one stall, as in a failover, does not freeze the page.
        usual = min(ended - now, tab.seconds if tab else 0)
        pause = min(usual * PAUSE_FACTOR * (len(self._tabs) + 1), _LONGEST_PAUSE_SECONDS)
        self._tabs[id] = _Tab(ended, ended + pause, ended - now, state)
        return response
