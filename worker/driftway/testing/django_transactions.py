"""Makes `connection=` work in Django's tests, whose transactions never commit."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import asyncpg

from driftway.client.loop_thread import loop_thread
from driftway.store.drivers import Driver, Rows, in_django_transaction, not_in_transaction


class MirroredTransaction:
    """Follows the `atomic` blocks of one Django connection on a connection to the test's namespace.

    Calls that are given Django's connection write here instead. Their writes are undone when a
    block around them is rolled back, and committed when the outermost block that the code under
    test opened is left. Django reports a rollback by dropping the block's `on_commit` callbacks.
    """

    def __init__(self, django: Any, database_url: str, stack: ExitStack) -> None:
        self._django = django
        self._url = database_url
        self._test_depth = len(django.atomic_blocks)
        self._own: asyncpg.Connection[Any] | None = None
        self._writes: list[Callable[[], None]] = []
        """The `on_commit` callback of each uncommitted write. Its index names its savepoint."""
        stack.callback(self._close)
        stack.enter_context(django.execute_wrapper(self._watch))

    @property
    def in_transaction(self) -> bool:
        """Whether the code under test has opened an `atomic` block."""
        return len(self._django.atomic_blocks) > self._test_depth

    def driver(self) -> Driver:
        """Begin a write, and return the connection for it."""
        cure = in_django_transaction(self._django)
        if not self.in_transaction:
            raise not_in_transaction(cure)
        self._follow()
        if self._own is None:
            self._own = loop_thread().call(asyncpg.connect(self._url))
        own = self._own
        self._execute(f"{'' if self._writes else 'BEGIN;'} SAVEPOINT write_{len(self._writes)}")

        def committed() -> None:  # Called after a real commit, as in a TransactionTestCase.
            if committed in self._writes:
                self._commit()

        self._writes.append(committed)
        self._django.on_commit(committed)

        async def run(statement: str, args: Sequence[Any]) -> Rows:
            return await own.fetch(statement, *args)

        return Driver(run, cure)

    def _watch(self, execute: Any, sql: Any, *rest: Any) -> Any:
        result = execute(sql, *rest)
        if not str(sql).startswith("ROLLBACK"):  # Django drops the callbacks only afterwards.
            self._follow()
        return result

    def _follow(self) -> None:
        if not self._writes:
            return
        waiting = [callback for _, callback, _ in self._django.run_on_commit]
        if (kept := sum(write in waiting for write in self._writes)) < len(self._writes):
            del self._writes[kept:]
            self._execute(f"ROLLBACK TO write_{kept}" if kept else "ROLLBACK")
        if self._writes and not self.in_transaction:
            self._commit()

    def _commit(self) -> None:
        self._writes.clear()
        self._execute("COMMIT")

    def _execute(self, statement: str) -> None:
        assert self._own is not None
        loop_thread().call(self._own.execute(statement))

    def _close(self) -> None:
        self._writes.clear()
        if self._own is not None:
            loop_thread().call(self._own.close())
