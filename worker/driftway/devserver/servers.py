"""Start and stop local Postgres and Redis together."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from driftway.devserver.account import postgres_account
from driftway.devserver.binaries import Binaries
from driftway.devserver.keeper import Keeper
from driftway.devserver.paths import make_scratch_folder
from driftway.devserver.postgres import LocalPostgres
from driftway.devserver.redis import LocalRedis
from driftway.devserver.saved_data import lock_saved_data
from driftway.devserver.server import explaining_failure


class LocalServers:
    """Postgres and Redis for the duration of a `with` block.

    ```python
    with LocalServers() as servers:
        print(servers.database_url, servers.redis_url)
    ```

    The data is deleted at the end, unless `keep` names a project folder: then Postgres finds its
    data again at the next start, under a new URL. `on_progress` is called with a message before
    each slow step, possibly from another thread. A failure raises `UnavailableError`.
    """

    postgres: LocalPostgres
    redis: LocalRedis

    def __init__(
        self,
        *,
        keep: str | os.PathLike[str] | None = None,
        on_progress: Callable[[str], None] | None = None,
    ) -> None:
        self._keep = None if keep is None else Path(keep).resolve()
        self._on_progress = on_progress
        self._running = ExitStack()

    @property
    def database_url(self) -> str:
        return self.postgres.url

    @property
    def redis_url(self) -> str:
        return self.redis.url

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # Enter the pool first so that it exits last. After a failure or Ctrl-C, its thread
            # stops waiting only once the keeper has closed.
            threads = stack.enter_context(ThreadPoolExecutor(1))
            self.postgres, self.redis = _prepare(stack, self._keep, self._on_progress)
            redis_started = threads.submit(self.redis.start)
            self.postgres.start()
            redis_started.result()
            threads.shutdown()
            self._running.push(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._running.close()


@dataclass(frozen=True, slots=True)
class ServerUrls:
    """Where a Postgres and a Redis listen."""

    database_url: str
    redis_url: str


@contextmanager
def servers_for_tests(*, on_progress: Callable[[str], None] | None = None) -> Iterator[ServerUrls]:
    """Yield the servers in DW_TEST_DATABASE_URL and DW_TEST_REDIS_URL, starting any that is unset.

    ```python
    with servers_for_tests() as servers:
        print(servers.database_url, servers.redis_url)
    ```
    """
    database_url = os.environ.get("DW_TEST_DATABASE_URL", "").strip()
    redis_url = os.environ.get("DW_TEST_REDIS_URL", "").strip()
    with ExitStack() as stack:
        if not database_url and not redis_url:
            both = stack.enter_context(LocalServers(on_progress=on_progress))
            database_url, redis_url = both.database_url, both.redis_url
        elif not database_url or not redis_url:
            postgres, redis = _prepare(stack, None, on_progress)
            (redis if database_url else postgres).start()
            database_url, redis_url = database_url or postgres.url, redis_url or redis.url
        yield ServerUrls(database_url, redis_url)


def _prepare(
    stack: ExitStack, keep: Path | None, on_progress: Callable[[str], None] | None
) -> tuple[LocalPostgres, LocalRedis]:
    """Return both servers, not yet started. Closing `stack` stops them."""
    with explaining_failure("The local servers", "Check the folder's permissions and free space."):
        account = postgres_account()
        saved = stack.enter_context(lock_saved_data(keep, account)) if keep else None
        if saved:
            account = saved.account
        scratch = make_scratch_folder(account)
        # The keeper removes it, unless the keeper never started or was killed.
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        keeper = Keeper(scratch, hold=[saved.lock] if saved else [])
        stack.callback(keeper.close)
        binaries = Binaries(keeper, on_progress)
        return LocalPostgres(keeper, binaries, account, saved), LocalRedis(keeper, binaries)
