import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from driftway.client import SealedError, UsageError
from driftway.extras.encryption import Encryption
from driftway.model import events as e
from driftway.model.config.plugins import load_envelope, load_interceptors
from driftway.model.envelopes import NO_CODEC, PayloadEnvelope
from driftway.routing.messages import QueryRequest
from driftway.worker import Worker
from driftway.workflow import activity
from tests.e2e.plugins.keys import BOTH, NEW, NEW_KEY, OLD, OLD_KEY, SECRET

PIECES = st.sampled_from(['{"outline":', ',"sealed":"', '"}', "sealed ", "outline", "é\0"])
TEXTS = st.lists(PIECES).map("".join)
DONE = e.WorkflowCompleted(Raw(e.to_text(SECRET)))
KEPT = (
    '{"outline":{"type":"WorkflowCompleted","result":"(sealed)"},"sealed":"AfVKZAtAZznyRJiira'
    "yqFAT2U1/BsE/nWiLFQTkKUgOY+5T25LGzrm/hG/7LxAc/ZYfcbhtCdlOSkivcJga6xrggh/FGdVd0NfTdHJHNaI"
    'kWoU1xsijiK5ZWBK6gd8WGpf6o+sg/3G9dIQ=="}'
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(TEXTS, st.sampled_from([NO_CODEC, PayloadEnvelope(OLD)]))
def test_data_that_looks_like_an_envelope_comes_back_as_it_was(text, writer):
    reader, args = PayloadEnvelope(BOTH), Raw(e.to_text([{"outline": text, "sealed": text}]))
    events = [e.SignalReceived(text, text, args), e.CancelRequested(text)]
    assert reader.read(e.decode_events, writer.write(events)) == events
    assert NO_CODEC.show(e.decode_events, writer.write(events))[0].name == text
    assert reader.read_value(writer.write_value(bytes(args))) == bytes(args)
    ask = QueryRequest("1", "me", "run", "peek", args)
    assert ask.encoded(writer).decoded(reader) == ask


def test_an_envelope_fits_no_decoder():
    for decoder in (e.decode_events, e.decode_delivery, e.decode_closing, e.decode_start):
        with pytest.raises(msgspec.DecodeError):
            decoder(PayloadEnvelope(OLD).write(DONE))


def test_what_was_sealed_by_an_earlier_release_opens():
    assert PayloadEnvelope(BOTH).read(e.decode_closing, KEPT) == DONE


def test_a_wrong_key_and_altered_data_are_told_apart():
    with pytest.raises(SealedError, match=f"needs the key {OLD.identity}, .* has {NEW.identity}"):
        PayloadEnvelope(NEW).open(PayloadEnvelope(OLD).write(DONE))
    data = OLD.encode(b"1")
    assert data != OLD.encode(b"1")
    with pytest.raises(ValueError, match="altered"):
        OLD.decode(data[:-1] + bytes([data[-1] ^ 1]))


def test_a_codec_that_decodes_to_noise_is_not_believed():
    class Shift:
        def __init__(self, by):
            self.encode = self.decode = lambda data: bytes(byte ^ by for byte in data)

    with pytest.raises(SealedError):
        PayloadEnvelope(Shift(1)).read_value(PayloadEnvelope(Shift(2)).write_value(b'"text"'))


def test_keys_are_read_as_people_save_them_and_never_shown():
    assert Encryption(f'"{NEW_KEY} ,\r\n{OLD_KEY}",\n').identity == BOTH.identity
    with pytest.raises(UsageError, match="key 2 is not 32 bytes") as caught:
        Encryption([NEW_KEY, OLD_KEY[4:]])
    assert OLD_KEY[4:] not in str(caught.value)
    with pytest.raises(UsageError, match="Set DW_PAYLOAD_KEYS"):
        Encryption()


def test_a_worker_does_not_store_plaintext_because_only_the_keys_were_set(monkeypatch):
    monkeypatch.setenv("DW_PAYLOAD_KEYS", NEW_KEY)
    urls = {"database_url": "postgresql://localhost/shop", "redis_url": "redis://localhost"}
    served = activity(name="noop")(lambda: None)
    with pytest.raises(UsageError, match="nothing would be encrypted"):
        Worker(served, **urls)
    assert Worker(served, payload_codec="", **urls).settings.envelope.codec is None


class Lossy:
    def encode(self, data):
        return b"0"

    decode = encode


@pytest.mark.parametrize(
    ("load", "given", "cause"),
    [
        (load_envelope, "tests.e2e.plugins.keys", "module:name"),
        (load_envelope, "no_such_module:codec", "No module named"),
        (load_envelope, "tests.e2e.plugins.keys:SECRET", "is str"),
        (load_envelope, Lossy(), "does not decode what it encodes"),
        (load_interceptors, "tests.e2e.plugins.keys:OLD", "Subclass Interceptor"),
    ],
)
def test_a_bad_hook_is_refused_with_its_cause(load, given, cause):
    with pytest.raises(UsageError, match=cause):
        load(given)
