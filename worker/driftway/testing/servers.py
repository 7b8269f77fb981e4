"""The servers that all the test environments of one process share."""

import atexit
import functools
from contextlib import ExitStack

from driftway.devserver import ServerUrls, servers_for_tests


@functools.cache
def shared_servers() -> ServerUrls:
    """Those in DW_TEST_DATABASE_URL and DW_TEST_REDIS_URL, or throwaway ones until exit."""
    running = ExitStack()
    atexit.register(running.close)
    return running.enter_context(servers_for_tests())
