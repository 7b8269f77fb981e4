"""The resources of a running console, which every page handler is given."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client, WorkerStatus
from driftway.console.access import Access
from driftway.console.cached_counts import PAUSE_FACTOR, CachedCount, CountResult
from driftway.console.live import REFRESHING, LivePages
from driftway.console.recent_stacks import RecentStacks
from driftway.console.rendering import render
from driftway.console.visitor import VISITOR
from driftway.model.config.settings import Settings
from driftway.monitoring.doctor import Diagnosis, examine_redis

T = TypeVar("T")

LIVE_PAUSE_FACTOR = 60
"""For pages that refresh themselves, all counts together take one part in this many of the time."""


class Page(NamedTuple):
    """A route and its handler."""

    path: str
    show: Callable[["Site", Request], Awaitable[Response]]
    title: str = ""
    """The page's label in the menu. A page with no title is not in the menu."""
    icon: str = ""
    """The SVG path of a 24 by 24 line icon."""
    methods: Sequence[str] = ("GET",)
    state: Callable[["Site", Request], Awaitable[Hashable]] | None = None
    """A cheap read. When its result changes, a live page is refreshed without the usual pause."""


class Site:
    """Owns the console's clients and cached counts. `Console` creates and closes it."""

    def __init__(
        self,
        settings: Settings,
        access: Access,
        pages: Sequence[Page],
        announce_link: Callable[[], None],
    ) -> None:
        self.access = access
        self.announce_link = announce_link
        self.namespace = settings.namespace
        self.menu = [page for page in pages if page.title]
        self.client = Client(**settings.keywords(), compatibility=settings.compatibility)
        # A second client has its own connections, so slow counts never delay a page.
        self._counting_client = Client(**settings.keywords(), compatibility=settings.compatibility)
        self.stacks = RecentStacks()
        self.stopping = False
        """Set from any thread. The server waits for open responses, so live ones must end."""
        self._one_count_at_a_time = asyncio.Lock()
        self._counts: dict[Hashable, CachedCount[Any]] = {}
        # It has its own lock, so that a Redis that does not answer delays no count.
        self._redis = CachedCount(lambda: examine_redis(settings), asyncio.Lock())
        self.live_pages = LivePages()

    @property
    def operator(self) -> str:
        """The name under which to log an action of the current request."""
        return VISITOR.get().operator

    async def cached(self, count: Callable[..., Awaitable[T]], *args: Hashable) -> CountResult[T]:
        """Return the latest result of `count(client, *args)`, without waiting for a slow count.

        Cache entries are never evicted, so `args` must have few possible values.
        """
        if (key := (count, *args)) not in self._counts:
            lock = self._one_count_at_a_time
            self._counts[key] = CachedCount(lambda: count(self._counting_client, *args), lock)
        factor = LIVE_PAUSE_FACTOR * len(self._counts) if REFRESHING.get() else PAUSE_FACTOR
        return await self._counts[key].read(factor)

    async def redis_findings(self) -> CountResult[list[Diagnosis]]:
        """Return what `dw doctor` finds about Redis, without waiting for one that is silent."""
        return await self._redis.read(pause_factor=1)

    async def live_workers(self) -> list[WorkerStatus]:
        """Return the workers that take work, the newest first."""
        live = [worker for worker in await self.client.admin.workers() if worker.state == "live"]
        return sorted(live, key=lambda worker: worker.started_at, reverse=True)

    async def wait_for_stop(self) -> None:
        while not self.stopping:
            await asyncio.sleep(0.2)

    def invalidate_counts(self) -> None:
        """Have every count taken again, after an action has changed something."""
        for count in self._counts.values():
            count.invalidate()

    def render(self, template: str, status: int = 200, /, **context: Any) -> Response:
        return render(template, status, site=self, visitor=VISITOR.get(None), **context)

    async def close(self) -> None:
        for count in (*self._counts.values(), self._redis):
            await count.close()
        await self.stacks.close()
        await self._counting_client.close()
        await self.client.close()
