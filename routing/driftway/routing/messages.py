"""What travels over Redis: the entries of streams, and messages to one worker or client."""

from typing import Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.model.envelopes import PayloadEnvelope
from driftway.model.failures import Failure
from driftway.model.status import Block


class StreamEntry(Struct, frozen=True, array_like=True, gc=False):
    """Ids only: of runs, or of the tasks of one activity."""

    ids: list[str]
    activity: str = ""


class _Message(Struct, frozen=True, tag=True, array_like=True, gc=False):
    """The tags are the wire format, which two releases share during a rolling upgrade."""


class RecheckTasks(_Message, frozen=True, tag="Poke"):
    """One of the worker's tasks is cancelled or gone."""


class Handoff(_Message, frozen=True, tag="Hand"):
    """Work that the worker who received it could not do."""

    entry: StreamEntry
    queue: str = ""
    """For tasks, whose slots depend on it."""


class QueryRequest(_Message, frozen=True, tag="Ask"):
    id: str
    asker: str
    run: str
    name: str
    args: Raw
    """An array, or else an envelope."""

    def encoded(self, envelope: PayloadEnvelope) -> "QueryRequest":
        return (
            self if envelope.codec is None else replace(self, args=Raw(envelope.write(self.args)))
        )

    def decoded(self, envelope: PayloadEnvelope) -> "QueryRequest":
        if memoryview(self.args)[0] != ord("{"):
            return self
        return replace(self, args=Raw(envelope.open(bytes(self.args).decode())))


class ResultPush(_Message, frozen=True, tag="Told"):
    """A run has closed or blocked, or has replied to a message."""

    run: str
    message_id: str | None
    body: str | None
    """The outcome or the reply, if it is small. Otherwise it must be read from Postgres."""


class QueryResponse(_Message, frozen=True, tag="Answer"):
    id: str
    kind: Literal["result", "misuse", "failed", "blocked", "sealed"]
    result: Raw = Raw(b"null")
    failure: Failure | None = None
    block: Block | None = None

    def encoded(self, envelope: PayloadEnvelope) -> "QueryResponse":
        if envelope.codec is None:
            return self
        return QueryResponse(self.id, "sealed", Raw(encode(envelope.write_value(encode(self)))))

    def decoded(self, envelope: PayloadEnvelope) -> "QueryResponse":
        if self.kind != "sealed":
            return self
        return msgspec.json.decode(
            envelope.read_value(msgspec.json.decode(self.result)), type=QueryResponse
        )


Message = RecheckTasks | Handoff | QueryRequest | ResultPush | QueryResponse

encode = msgspec.json.Encoder().encode
decode_entry = msgspec.json.Decoder(StreamEntry).decode
decode_messages = msgspec.json.Decoder(list[Message]).decode
