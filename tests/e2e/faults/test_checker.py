"""The checker can fail: this corrupts the records of a correct workload to break each rule."""

import asyncio
from contextlib import suppress

import msgspec

from tests.e2e.faults import checker as rules
from tests.e2e.faults.checker import Checker
from tests.e2e.faults.fleet import SupervisedWorker
from tests.e2e.faults.flows import Effect
from tests.e2e.faults.load import Acknowledged, Load
from tests.e2e.faults.run import prepare
from tests.e2e.faults.single import configure

_SWAP = "UPDATE driftway.history SET events = replace(events, '{}', '{}')"
IN_THE_DATABASE = [
    (rules.FINISH, "DELETE FROM driftway.runs WHERE type = 'Approval'"),
    (rules.FINISH, "UPDATE driftway.runs SET outcome = NULL WHERE type = 'Fan'"),
    (rules.MESSAGES, """UPDATE driftway.runs SET outcome = replace(outcome, '"x0"', '"x1"')"""),
    (rules.OUTCOME, _SWAP.format('"step":2,"result"', '"step":1,"result"')),
    (rules.COMPATIBLE, "UPDATE driftway.joined SET markers = '{a}'"),
    (rules.REPLAY, _SWAP.format('"name":"reserve"', '"name":"other"')),
    (rules.AGREES, _SWAP.format('"args":["x0"]', '"args":["x1"]')),
    (rules.AGREES, _SWAP.format('"args":[""]', '"args":["0123456789ab"]')),
    (rules.BLOBS, "DELETE FROM driftway.blob_references"),
    (rules.BLOBS, "UPDATE driftway.blobs SET data = data || 'x'::bytea"),
    (rules.UNDO, _SWAP.format('"name":"release"', '"name":"other"')),
    (rules.STREAM, "DELETE FROM driftway.stream_batches WHERE activity = 'reserve'"),
    (rules.STREAM, "UPDATE driftway.stream_batches SET items = replace(items, 'x0', 'x1')"),
    (rules.STREAM, "UPDATE driftway.stream_batches SET last_cursor = last_cursor + 1e9"),
    (
        rules.NO_LEFTOVERS,
        "INSERT INTO driftway.inbox (run_id, n, body) VALUES (gen_random_uuid(), 1, '')",
    ),
]
IN_THE_EFFECTS = [
    (rules.COMMIT, {"at": 0.0}),
    (rules.COMMIT, {"key": "never committed"}),
    (rules.COMMIT, {"given": "by a turn that lost"}),
    (rules.COMPATIBLE, {"worker": "a1"}),
    (rules.OUTCOME, {"token": "never recorded"}),
]


class _Undo(Exception):
    pass


async def test_each_rule_is_reported_when_it_is_broken(own_space, tmp_path_factory):
    space, database = own_space, own_space.database()
    await configure(space.servers.postgres)
    await prepare(space, database)
    async with (
        SupervisedWorker(space, "b2", ttl=30).running(),
        space.client(compatibility="b") as client,
    ):
        load = Load(client, seed=1)
        await asyncio.gather(*map(load.one, range(100)))

    async def broken(database, folder=space.folder):
        checker = Checker(load, folder)
        await checker.check(database)
        return set(checker.violations)

    assert await broken(database) == set()
    for rule, statement in IN_THE_DATABASE:
        with suppress(_Undo):
            async with database.transaction() as within:
                await within.fetch(statement)
                assert rule in await broken(within), statement
                raise _Undo
    [log] = space.folder.glob("effects-*")
    effects = msgspec.json.Decoder(Effect).decode_lines(log.read_bytes())
    for rule, changes in IN_THE_EFFECTS:
        folder = tmp_path_factory.mktemp("effects")
        forged = [msgspec.structs.replace(effect, **changes) for effect in effects]
        (folder / log.name).write_bytes(msgspec.json.Encoder().encode_lines(forged))
        assert rule in await broken(database, folder), changes

    # A missing run is excused only if its start was acknowledged while the replica was behind.
    missing = load.acknowledged["missing"] = Acknowledged("Chain", 1, at=1.5)
    load.losses.begin(1).end = 2
    assert await broken(database) == set()
    missing.at = 2.5
    assert await broken(database) == {rules.FINISH}
    await database.close()
