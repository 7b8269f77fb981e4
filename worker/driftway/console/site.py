"""What every page is given."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client
from driftway.console.access import Access
from driftway.console.cached_counts import CachedCount, Reading
from driftway.console.rendering import render
from driftway.model.config.settings import Settings
from driftway.store.database import Database

T = TypeVar("T")


class Page(NamedTuple):
    path: str
    show: Callable[["Site", Request], Awaitable[Response]]
    title: str = ""
    """Its entry in the menu, if it has one."""
    icon: str = ""
    """The path of a 24 by 24 line drawing."""
    methods: Sequence[str] = ("GET",)


class Site:
    def __init__(self, settings: Settings, access: Access, pages: Sequence[Page]) -> None:
        self.access = access
        self.namespace = settings.namespace
        self.menu = [page for page in pages if page.title]
        self.client = Client(**settings.keywords(), compatibility=settings.compatibility)
        # Its own connections, so that slow counts never hold up a page.
        self._counter = Client(**settings.keywords(), compatibility=settings.compatibility)
        self._one_count_at_a_time = asyncio.Lock()
        self._tallies: dict[Hashable, CachedCount[Any]] = {}

    async def database(self) -> Database:
        return await self.client.connection().database()

    async def tally(self, count: Callable[..., Awaitable[T]], *args: Hashable) -> Reading[T]:
        """The latest `count(client, *args)`. It is kept for good, so `args` must be few."""
        if (key := (count, *args)) not in self._tallies:
            turn = self._one_count_at_a_time
            self._tallies[key] = CachedCount(lambda: count(self._counter, *args), turn)
        return await self._tallies[key].read()

    def outdate(self) -> None:
        for tally in self._tallies.values():
            tally.outdate()

    def render(self, template: str, status: int = 200, /, **context: Any) -> Response:
        return render(template, status, site=self, **context)

    async def close(self) -> None:
        for tally in self._tallies.values():
            await tally.close()
        await self._counter.close()
        await self.client.close()
