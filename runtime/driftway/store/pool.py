"""The pool of Postgres connections behind a `Database`.

asyncpg's own pool starts a task for every release, which costs more than a short statement does.
"""

import asyncio
from contextlib import suppress
from contextvars import Context

from driftway.model.config.postgres_url import parse_postgres_url
from driftway.model.config.settings import Settings
from driftway.model.errors import UsageError
from driftway.model.log import log
from driftway.store.primary import PrimaryFinder
from driftway.store.sessions import Session, SessionOpener

CONNECT_SECONDS = 5
_WATCH_SECONDS = 0.75
"""With several hosts, a connection in use for a whole period makes the pool ask the others."""


class ConnectionPool:
    """Opens up to `size` connections on demand, and keeps the idle ones for reuse.

    When another host of the URL takes over, it closes the connections to the old one. Their
    statements then fail as on any lost connection, and `Database` resends them.
    """

    def __init__(self, settings: Settings, size: int, primary_only: bool) -> None:
        url = parse_postgres_url(settings.database_url)
        self.several_hosts = len(url.hosts) > 1
        self.has_own_timeout = url.connect_timeout is not None
        self._primary_only = primary_only or url.primary_only
        opener = SessionOpener(
            settings.database_password_callback,
            url.connect_timeout or CONNECT_SECONDS,
            primary_only=self._primary_only,
            timelines=self.several_hosts,
        )
        self._finder = PrimaryFinder(url.hosts, opener)
        self._capacity = asyncio.Semaphore(size)
        self._idle: list[Session] = []
        self._open: set[Session] = set()
        self._slow: set[Session] = set()
        """The sessions that have been in use since the last look."""
        self._watch: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def acquire(self) -> Session:
        """Return the most recently used connection, whose server process has cached its plans."""
        await self._capacity.acquire()
        while self._idle:
            if self._is_usable(session := self._idle.pop()):
                break
            self._drop(session)
        else:
            try:
                session = await self._finder.connect()
            except BaseException:
                self._capacity.release()
                raise
            for old in list(self._open):
                if old.host != session.host and 0 < old.timeline < session.timeline:
                    self._drop(old)
            self._open.add(session)
        if self.several_hosts and self._watch is None:
            self._look_later()
        return session

    def _is_usable(self, session: Session) -> bool:
        if session.connection.is_closed():
            return False
        if session.pooled or not self._primary_only:
            return True
        # The server announces a change of this setting, so reading it takes no round trip.
        settings = session.connection.get_settings()
        return getattr(settings, "default_transaction_read_only", "off") == "off"

    def release(self, session: Session, reusable: bool) -> None:
        self._slow.discard(session)
        if reusable:
            self._idle.append(session)
        else:
            self._drop(session)
        self._capacity.release()

    def drop_idle(self) -> None:
        while self._idle:
            self._drop(self._idle.pop())

    def close(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
            self._watch = None
        self._idle.clear()
        for session in list(self._open):
            self._drop(session)

    def _drop(self, session: Session) -> None:
        self._open.discard(session)
        self._slow.discard(session)
        session.connection.terminate()

    def _look_later(self) -> None:
        self._slow = self._open.difference(self._idle)
        self._watch = None
        if self._slow:
            loop = asyncio.get_running_loop()
            self._watch = loop.call_later(_WATCH_SECONDS, self._look, context=Context())

    def _look(self) -> None:
        if self._slow:
            self._watch = asyncio.create_task(self._leave_replaced_hosts())
        else:
            self._look_later()

    async def _leave_replaced_hosts(self) -> None:
        for host, slow in {session.host: session for session in self._slow}.items():
            with suppress(UsageError):  # The next connection reports it to a caller.
                if await self._finder.is_replaced(slow):
                    log().warning("Another Postgres host has taken over", previous=host.name)
                    for session in list(self._open):
                        if session.host == host:
                            self._drop(session)
        self._look_later()
