"""Finding the primary among the hosts of a URL, and telling when another has replaced it."""

import asyncio
from collections.abc import Sequence

from driftway.model.config.postgres_url import Host
from driftway.store.sessions import ConnectError, Failure, Session, SessionOpener

_HEAD_START_SECONDS = 0.5
"""How long the last known primary is tried alone."""
_ASK_AGAIN_SECONDS = 0.5
_RIVAL_SECONDS = 0.25
"""How long to wait, once a primary has answered, for one that was promoted after it."""
_FROZEN_SECONDS = 2.0


class PrimaryFinder:
    """Connects a pool to the primary. A host that hangs never keeps it from the others."""

    def __init__(self, hosts: Sequence[Host], opener: SessionOpener) -> None:
        self._hosts = hosts
        self._opener = opener
        self._last: Session | None = None

    async def connect(self) -> Session:
        if len(self._hosts) == 1:
            return await self._opener.open(self._hosts[0])
        self._last = await self._search(self._hosts, self._last)
        return self._last

    async def is_replaced(self, session: Session) -> bool:
        """Whether to give up on a session that is slow to answer, because another host took over.

        Slowness alone is never enough, so a long statement on a healthy primary is left to finish.
        """
        try:
            other = await self._search([host for host in self._hosts if host != session.host], None)
        except ConnectError:
            return False
        other.connection.terminate()
        # Without a promotion, the two hosts may be proxies in front of one server.
        replaced = other.timeline > session.timeline > 0 or not await self._serves(session.host)
        if replaced:
            self._last = other
        return replaced

    async def _serves(self, host: Host) -> bool:
        try:
            async with asyncio.timeout(_FROZEN_SECONDS):
                (await self._opener.open(host)).connection.terminate()
        except TimeoutError:
            return False
        except ConnectError as error:
            return bool(error.failures & {Failure.NOT_READY, Failure.LOGIN})
        return True

    async def _search(self, hosts: Sequence[Host], last: Session | None) -> Session:
        """Ask the hosts side by side, until one is the primary or each has failed once."""
        found: list[Session] = []
        errors: dict[Host, ConnectError] = {}
        changed, ask_all = asyncio.Event(), asyncio.Event()

        async def ask(host: Host) -> None:
            if last is not None and host != last.host:
                await ask_all.wait()
            try:
                while True:
                    try:
                        found.append(await self._opener.open(host))
                        errors.pop(host, None)
                        return
                    except ConnectError as error:
                        errors[host] = error
                    ask_all.set()
                    changed.set()
                    # A standby may be promoted while a frozen host uses up its timeout.
                    await asyncio.sleep(_ASK_AGAIN_SECONDS)
            finally:
                changed.set()

        loop, best = asyncio.get_running_loop(), None
        tasks = [loop.create_task(ask(host)) for host in hosts]
        timer = loop.call_later(_HEAD_START_SECONDS, ask_all.set)
        try:
            while not found and len(errors) < len(hosts):
                await changed.wait()
                changed.clear()
                for task in tasks:
                    if task.done():
                        task.result()  # A malformed URL ends the search.
            if not found:
                raise ConnectError(
                    "no host is a primary ("
                    + "; ".join(f"{host.name}: {errors[host]}" for host in hosts)
                    + ")",
                    *(failure for error in errors.values() for failure in error.failures),
                )
            if last is None or (found[0].host, found[0].timeline) != (last.host, last.timeline):
                # A deposed primary accepts writes until it is told, so look for a later one.
                ask_all.set()
                if rest := [t for t, host in zip(tasks, hosts, strict=True) if host not in errors]:
                    await asyncio.wait(rest, timeout=_RIVAL_SECONDS)
            best = max(found, key=lambda session: (session.timeline, -hosts.index(session.host)))
            return best
        finally:
            timer.cancel()
            for task in tasks:
                task.cancel()
            for session in found:
                if session is not best:
                    session.connection.terminate()
