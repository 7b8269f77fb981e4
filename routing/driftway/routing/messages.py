"""The wire format on Redis: stream entries, and messages to one worker or client."""

from typing import Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.model.envelopes import PayloadEnvelope
from driftway.model.failures import Failure
from driftway.model.status import Block


class StreamEntry(Struct, frozen=True, array_like=True, gc=False):
    """The ids of ready runs or, if `activity` is set, the keys of that activity's ready tasks.

    An entry with no ids asks its reader to sweep, as some new runs have a priority or a limit key.
    """

    ids: list[str]
    activity: str = ""


class _Message(Struct, frozen=True, tag=True, array_like=True, gc=False):
    """The tags are the wire format, which two releases share during a rolling upgrade."""


class RecheckTasks(_Message, frozen=True, tag="Poke"):
    """A task that the worker holds has changed, so it should compare its tasks with Postgres."""


class Handoff(_Message, frozen=True, tag="Hand"):
    """Work that another worker received and could not do."""

    entry: StreamEntry
    queue: str = ""
    """Set for tasks, because the queue decides which slots they use."""


class QueryRequest(_Message, frozen=True, tag="Ask"):
    id: str
    asker: str
    """The id of the client whose channel gets the response."""
    run: str
    name: str
    args: Raw
    """A JSON array, or an envelope if the client has a codec."""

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


class NewItems(_Message, frozen=True, tag="Emitted"):
    """A run's stream has new items, which its reader must fetch from Postgres."""

    run: str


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


Message = RecheckTasks | Handoff | QueryRequest | ResultPush | NewItems | QueryResponse

encode = msgspec.json.Encoder().encode
decode_entry = msgspec.json.Decoder(StreamEntry).decode
decode_messages = msgspec.json.Decoder(list[Message]).decode
