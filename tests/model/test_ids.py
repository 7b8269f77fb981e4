import time
from uuid import RFC_4122, UUID

from driftway.model.ids import new_id, ordered_id, run_id_of, task_key


def test_an_id_is_a_version_7_uuid_of_its_time():
    before = int(time.time() * 1000)
    id = new_id()
    parsed = UUID(id)
    assert (str(parsed), parsed.version, parsed.variant) == (id, 7, RFC_4122)
    assert before <= parsed.int >> 80 <= time.time() * 1000


def test_ids_made_in_one_instant_differ(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1.8e9)
    assert len({new_id() for _ in range(5000)}) == 5000


def test_ids_made_a_microsecond_apart_sort_in_order(monkeypatch):
    clock = (1.8e9 + n / 1e6 for n in range(10**6))
    monkeypatch.setattr(time, "time", lambda: next(clock))
    ids = [new_id() for _ in range(3000)]
    assert ids == sorted(ids)


def test_ids_that_replay_derives_never_change():
    assert ordered_id(1.5, bytes(range(1, 33))) == "00000000-05dc-7010-8203-040506070809"
    assert [run_id_of("c", 0), run_id_of("c", 2)] == ["c", "c.2"]
    assert [task_key("c", 2, 3, None), task_key("c", 2, 3, 42)] == ["c.2:3", "c.0000000042:3"]
