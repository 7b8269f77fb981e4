"""Load a client's settings and open its connection, each at first use."""

import asyncio
from collections.abc import Callable

from driftway.client.connection import Connection
from driftway.model.config.settings import ServerOverrides, Settings
from driftway.store.database import Database


class Connector:
    """Owns a client's settings and its current `Connection`.

    A `Client` creates one and shares it with every handle that it returns. Handles ask for the
    connection on each call, so they keep working after `close()` or a fork.
    """

    def __init__(self, load: Callable[[], Settings], *, load_now: bool) -> None:
        self._load = load
        self._connection: Connection | None = None
        self._fixed_settings = load() if load_now else None
        self._cached_settings: tuple[int, Settings] | None = None

    @property
    def settings(self) -> Settings:
        """The settings, reloaded if a test environment has since redirected the process."""
        if self._fixed_settings is not None:
            return self._fixed_settings
        if self._cached_settings is None or self._cached_settings[0] != ServerOverrides.changes:
            self._cached_settings = ServerOverrides.changes, self._load()
            if (stale := self.detach()) is not None and not stale.loop.is_closed():
                asyncio.run_coroutine_threadsafe(stale.close(), stale.loop)
        return self._cached_settings[1]

    def connection(self) -> Connection:
        """Return the connection, creating it on the running event loop if there is none."""
        settings = self.settings
        if self._connection is None:
            self._connection = Connection(settings)
        else:
            self._connection.check_loop()
        return self._connection

    async def database(self) -> Database:
        """Return the connection's database, once its schema version has been checked."""
        return await self.connection().database()

    def detach(self) -> Connection | None:
        """Give up the connection without closing it. The next call opens a new one."""
        connection, self._connection = self._connection, None
        return connection

    async def close(self) -> None:
        if (connection := self.detach()) is not None:
            await connection.close()
