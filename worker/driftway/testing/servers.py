"""The servers that all the test environments of one process share."""

import atexit
import functools
from contextlib import ExitStack

from driftway.devserver import ServerUrls, servers_for_tests


@functools.cache
def shared_servers() -> ServerUrls:
    """Return the test servers, starting them on first use and stopping them at exit.

    Servers named in DW_TEST_DATABASE_URL and DW_TEST_REDIS_URL are used instead, if set.
    """
    running = ExitStack()
    atexit.register(running.close)
    return running.enter_context(servers_for_tests())
