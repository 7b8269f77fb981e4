"""An activity process's end of its socket to the worker."""

import os
import socket
import threading
import time

from driftway.worker.activities.processes.protocol import (
    LENGTH,
    TO_PROCESS,
    Call,
    Draining,
    Heartbeat,
    Setup,
    frame,
)

_HEARTBEAT_SECONDS = 0.02
_HEARTBEAT_BURST = 20


class Channel:
    """Sends messages from any thread, and thins out heartbeats so that a loop cannot flood."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._incoming = self._socket.makefile("rb")
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._allowance = _HEARTBEAT_BURST
        self._unsent: Heartbeat | None = None
        self._has_beaten = threading.Event()
        threading.Thread(target=self._send_delayed_heartbeats, daemon=True).start()

    def receive(self) -> Setup | Call | Draining | None:
        """Return None once the worker has no more work for this process."""
        if not (header := self._incoming.read(LENGTH.size)):
            return None
        return TO_PROCESS.decode(self._incoming.read(*LENGTH.unpack(header)))

    def send(self, message: object) -> bool:
        """Return False in a fork of this process, whose writes would mix with ours."""
        if os.getpid() != self._pid:
            return False
        with self._lock:
            self._flush()
            self._socket.sendall(frame(message))
        return True

    def heartbeat(self, progress: bytes | None) -> None:
        # Sent from this thread where possible, as the code may go on to crash or hold the GIL.
        if os.getpid() != self._pid:
            return
        with self._lock:
            if progress is not None or self._unsent is None:
                self._unsent = Heartbeat(progress)
            if self._allowance:
                self._allowance -= 1
                self._flush()
                self._has_beaten.set()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, None
        if unsent is not None:
            self._socket.sendall(frame(unsent))

    def _send_delayed_heartbeats(self) -> None:
        while self._has_beaten.wait():
            time.sleep(_HEARTBEAT_SECONDS)
            with self._lock:
                if self._unsent is not None:
                    self._flush()
                elif self._allowance < _HEARTBEAT_BURST:
                    self._allowance += 1
                else:
                    self._has_beaten.clear()
