"""Blobs' format, and the envelopes that refer to them."""

import random

import pytest
from msgspec import Raw, structs

from driftway.model import events as e
from driftway.model.blob_references import BlobError, Value, payloads_in
from driftway.model.blobs import format
from driftway.model.blobs.recent import RecentValues, most_similar
from driftway.model.envelopes import NO_CODEC, PayloadEnvelope, blobs_of, has_blobs
from driftway.model.limits import MIB
from tests.e2e.plugins.keys import OLD

ID = "0123456789abcdef" * 2
envelopes = pytest.mark.parametrize("envelope", [NO_CODEC, PayloadEnvelope(OLD)])


@envelopes
@pytest.mark.parametrize("seed", range(5))
def test_edits_anywhere_are_stored_as_small_deltas_that_read_back(envelope, seed):
    rng = random.Random(seed)
    data = rng.randbytes(rng.randrange(20_000, 200_000))
    chain = [format.whole(memoryview(data), envelope)]
    for _ in range(10):
        base = chain[-1].header.value(chain[-1].id, data)
        at = rng.randrange(len(data))
        data = data[:at] + rng.randbytes(500) + data[at + rng.randrange(500) :]
        assert most_similar(data, [base, Value("other", rng.randbytes(9000))]) is base
        chain.append(format.delta(memoryview(data), base, envelope))
        assert len(chain[-1].data) < 1000
    stored = [format.checked(blob.id, blob.data) for blob in chain]
    assert format.content(stored, b"", envelope) == data
    with pytest.raises(BlobError, match="corrupt"):
        format.checked(chain[0].id, chain[0].data[:-1])


@envelopes
def test_text_with_a_blob_cannot_be_read_without_it(envelope):
    large, lookalike = Raw(b'"large"'), Raw(f'"(blob {ID}, 7 bytes)"')
    events = [e.ChildClosed(1, e.WorkflowCompleted(large)), e.ActivityCompleted(2, lookalike)]
    text = envelope.write_with_blobs(events, lambda payload: ID if payload is large else None)
    assert blobs_of(text) == blobs_of(envelope.unseal(text)) == {ID: 7}
    with pytest.raises(BlobError):
        envelope.read(e.decode_events, text)
    closed, completed = envelope.read(e.decode_events, text, {ID: Value(ID, b'"large"')})
    assert closed == events[0]
    assert b"blob " in bytes(completed.result)  # A user's string is not taken for a reference.


@envelopes
def test_a_blob_inside_a_payload_is_listed_but_need_not_be_loaded(envelope):
    event = e.SignalReceived("1", "put", Raw(f'[{{"id":"driftway-blob:{ID}"}}]'))
    text = envelope.write(event)
    assert has_blobs(text) and not blobs_of(text)
    assert envelope.read(e.decode_delivery, text) == event


def test_every_payload_of_every_event_can_become_a_blob():
    payload = Raw(b"1")
    for kind in (*e.Event.__args__, e.Start, e.TaskCall):
        fields = structs.fields(kind)
        given = {f.name: payload if f.type is Raw else None for f in fields}
        found = [each for _, each in payloads_in(kind(**given))]
        assert len(found) == sum(f.type is Raw for f in fields), kind


def test_a_run_remembers_only_its_last_few_values():
    recent = RecentValues()
    for n in range(300):
        recent.add(Value(f"{n}", bytes(MIB), base=f"{n - 1}" if n < 200 else None))
        assert recent.size <= (MIB if n < 200 else 4 * MIB)
