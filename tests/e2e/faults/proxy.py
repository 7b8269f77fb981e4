"""A relay between two unix sockets, which can fail as a network does."""

import asyncio

# Only statements that write carry a payload or an event.
_WRITES = (b'"args":', b'"result":')
# Postgres's "ready, and in no transaction": whatever came before it has been committed.
_COMMITTED = b"Z\x00\x00\x00\x05I"


class _End(asyncio.Protocol):
    def __init__(self, proxy, other=None):
        self.proxy = proxy
        self.other = other
        self.transport = None
        self.silent = False
        self.swallowed = None

    def connection_lost(self, error):
        self.proxy.ends.discard(self)
        if self.other is not None and not self.silent:
            self.other.transport.close()


class _ClientEnd(_End):
    def connection_made(self, transport):
        self.transport = transport
        self._early = []
        self._connecting = asyncio.create_task(self._connect())

    async def _connect(self):
        proxy, loop = self.proxy, asyncio.get_running_loop()
        try:
            await proxy.flowing.wait()
            _, server = await loop.create_unix_connection(
                lambda: _ServerEnd(proxy, self), proxy.target
            )
        except OSError:
            self.transport.abort()
            return
        if self.transport.is_closing():
            server.transport.close()
            return
        self.other = server
        proxy.ends |= {self, server}
        self.data_received(b"".join(self._early))

    def data_received(self, data):
        proxy, server = self.proxy, self.other
        if server is None:
            self._early.append(data)
        elif not self.silent and not server.transport.is_closing():
            if proxy.replies_to_lose and any(sign in data for sign in _WRITES):
                proxy.replies_to_lose -= 1
                server.swallowed = b""
            server.transport.write(data)


class _ServerEnd(_End):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if self.swallowed is not None:
            self.swallowed += data
            if self.swallowed.endswith(_COMMITTED):
                self.proxy.lost_replies += 1
                self.transport.abort()
        elif not self.silent and not self.other.transport.is_closing():
            self.other.transport.write(data)


class Proxy:
    def __init__(self, path, target):
        self.path = str(path)
        self.target = str(target)
        self.ends = set()
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.replies_to_lose = 0
        """This many of the next writes will commit, and then lose their connection unanswered."""
        self.lost_replies = 0

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self._server = await loop.create_unix_server(lambda: _ClientEnd(self), self.path)
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.cut()

    def _open(self):
        return [end for end in self.ends if not end.transport.is_closing()]

    def cut(self):
        for end in self._open():
            end.transport.abort()

    async def stall(self, seconds):
        """Hold back all traffic for a while, and then deliver it."""
        self.flowing.clear()
        for end in self._open():
            end.transport.pause_reading()
        await asyncio.sleep(seconds)
        self.flowing.set()
        for end in self._open():
            end.transport.resume_reading()

    def silence(self):
        """Drop all further traffic on the open connections, without closing them."""
        for end in self._open():
            end.silent = True
