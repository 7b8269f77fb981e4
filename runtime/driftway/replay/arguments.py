"""The arguments of one call to an activity or a child, and whether history has the same."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from driftway.model.payloads.serializer import brief, decode_shown, encode_untyped_args
from driftway.model.payloads.signatures import NO_KEYWORDS, Signature

Encoded = tuple[Raw, Raw]
"""Positional arguments and keywords, as history stores them."""

_SHOWN = 200


class Call(Struct, frozen=True, gc=False):
    name: str
    signature: Signature | None
    """None for a child that is named by a string."""
    args: Sequence[Any]
    keywords: Mapping[str, Any]
    volatile: frozenset[str]
    """Parameters and fields that may differ on every replay."""

    def encode(self) -> Encoded:
        if self.signature is None:
            return encode_untyped_args(self.args, self.name), NO_KEYWORDS
        return self.signature.encode_call(self.args, self.keywords)

    def meaning(self, encoded: Encoded) -> bytes:
        """JSON that is equal for equal calls, whatever the order of their keys."""
        return msgspec.json.encode(self._compared(encoded), order="sorted")

    def as_written(self, encoded: Encoded) -> bytes:
        """Like `meaning`, but the order of keys counts."""
        return msgspec.json.encode(self._compared(encoded))

    def _compared(self, encoded: Encoded) -> list[Any]:
        args = decode_shown(encoded[0])
        keywords = decode_shown(encoded[1]) if encoded[1] else {}
        if self.volatile:
            names = () if self.signature is None else self.signature.positional_names
            for index, name in enumerate(names[: len(args)]):
                if name in self.volatile:
                    args[index] = None
            args, keywords = _without(self.volatile, [args, keywords])
        return [self.name, args, keywords]

    def in_todays_form(self, recorded: Encoded) -> Encoded:
        """Recorded arguments as today's types would write them: with a new field's default, say."""
        if self.signature is None:
            return recorded
        return self.signature.encode_call(*self.signature.decode_call(*recorded))

    def decodes_equal(self, recorded: Encoded, asked: Encoded) -> bool:
        """True also where only the order of a set differs."""
        if self.signature is None:
            return False
        return self.signature.decode_call(*recorded) == self.signature.decode_call(*asked)


def _without(names: frozenset[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without(names, item) for key, item in value.items() if key not in names}
    return [_without(names, item) for item in value] if isinstance(value, list) else value


def show_call(name: str, encoded: Encoded) -> str:
    args, keywords = encoded
    inside = brief(args, _SHOWN).removeprefix("[").removesuffix("]")
    return f"{name}({inside}{f', {brief(keywords, _SHOWN)}' if keywords else ''})"
