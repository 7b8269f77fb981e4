import pytest

from driftway.model.ids import new_id, new_turn_id
from driftway.store import schema
from driftway.store.results import LeaseLost
from driftway.store.writes import runs, turns, workers
from driftway.store.writes.workers import WorkerInfo


def name_of(result):
    if isinstance(result, runs.MessageAccepted):
        return "duplicate" if result.duplicate else "accepted"
    return result


class Store:
    """The store's calls, with everything that a test does not care about filled in."""

    def __init__(self, database):
        self.database = database

    async def join(self, markers=("",), ttl=600):
        member = WorkerInfo(new_id(), "w", "code", "", list(markers), ["q"], ["W"], ["f"], ["a"])
        await workers.join(self.database, member, ttl)
        return member

    async def start(self, count=1, marker=""):
        ids = [new_id() for _ in range(count)]
        new = [runs.NewRun(id, id, "W", "q", marker, '{"args":[]}', None, None) for id in ids]
        await runs.start(self.database, new, "watcher")
        return ids

    async def send(self, *ids, message=None):
        new = [runs.NewMessage(id, None, message or new_id(), "{}", None, None) for id in ids]
        results, notifications = await runs.send(self.database, new)
        return [*map(name_of, results), *(type(each).__name__ for each in notifications)]

    async def load(self, id):
        [row] = await turns.load(self.database, [turns.LoadRequest(id, 0, True, None)])
        return row

    def turn(self, row, *, close=False, tasks=(), leased=False, extras=None):
        """A turn that takes all that was in the inbox when `row` was loaded."""
        new = [
            turns.NewTask(row.id, f"{row.id}:{n}", 0, n, "q", row.marker, "a", "{}", None, leased)
            for n in tasks
        ]
        ending = ("completed", "{}") if close else (None, None)
        return turns.Commit(
            row.id, row.seq, row.read, row.sent, row.now, "[]", None, row.marker, None,
            *ending, (), new, extras, new_turn_id(), row.last_turn,
            row.entry_ids and row.entry_ids[-1],
        )  # fmt: skip

    async def commit(self, member, *commits):
        """Return the turns' outcomes, then the names of the notifications, or `LeaseLost`."""
        result = await turns.commit(self.database, member.id, commits)
        if isinstance(result, LeaseLost):
            return result
        return [*result.outcomes.values(), *(type(each).__name__ for each in result.notifications)]


@pytest.fixture
async def store(space):
    database = space.database()
    await schema.migrate(database)
    yield Store(database)
    await database.close()
