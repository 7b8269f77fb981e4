"""What travels over Redis: the entries of streams, and messages to one worker or client."""

from typing import Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.model.failures import Failure
from driftway.model.sealing import Seals
from driftway.model.status import Block


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """Ids only: of runs, or of the tasks of one activity."""

    ids: list[str]
    activity: str = ""


class _Message(Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class Poke(_Message, frozen=True):
    """One of the worker's tasks is cancelled or gone."""


class Hand(_Message, frozen=True):
    """Work that the worker who received it could not do."""

    entry: Entry
    queue: str = ""
    """For tasks, whose slots depend on it."""


class Ask(_Message, frozen=True):
    id: str
    asker: str
    run: str
    name: str
    args: Raw
    """An array, or else an envelope."""

    def sealed(self, seals: Seals) -> "Ask":
        return self if seals.codec is None else replace(self, args=Raw(seals.write(self.args)))

    def opened(self, seals: Seals) -> "Ask":
        if memoryview(self.args)[0] != ord("{"):
            return self
        return replace(self, args=Raw(seals.open(bytes(self.args).decode())))


class Told(_Message, frozen=True):
    """A run has closed or blocked, or has replied to a message."""

    run: str
    message_id: str | None
    body: str | None
    """The outcome or the reply, if it is small. Otherwise it must be read from Postgres."""


class Answer(_Message, frozen=True):
    id: str
    kind: Literal["result", "misuse", "failed", "blocked", "sealed"]
    result: Raw = Raw(b"null")
    failure: Failure | None = None
    block: Block | None = None

    def sealed(self, seals: Seals) -> "Answer":
        if seals.codec is None:
            return self
        return Answer(self.id, "sealed", Raw(encode(seals.write_value(encode(self)))))

    def opened(self, seals: Seals) -> "Answer":
        if self.kind != "sealed":
            return self
        return msgspec.json.decode(seals.read_value(msgspec.json.decode(self.result)), type=Answer)


Message = Poke | Hand | Ask | Told | Answer

encode = msgspec.json.Encoder().encode
decode_entry = msgspec.json.Decoder(Entry).decode
decode_messages = msgspec.json.Decoder(list[Message]).decode
