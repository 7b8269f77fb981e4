"""The arguments of one call to an activity or a child, in forms that can be compared."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from driftway.model.payloads.serializer import brief, decode_shown, encode_untyped_args
from driftway.model.payloads.signatures import NO_KEYWORDS, Signature

Encoded = tuple[Raw, Raw]
"""Positional arguments and keywords, as history stores them."""

_SHOWN_LENGTH = 200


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

    def canonical(self, encoded: Encoded) -> bytes:
        """Return JSON that is the same for equal calls, whatever the order of their keys."""
        return msgspec.json.encode(self._without_volatile(encoded), order="sorted")

    def as_written(self, encoded: Encoded) -> bytes:
        """Like `canonical`, but keep the order of keys."""
        return msgspec.json.encode(self._without_volatile(encoded))

    def _without_volatile(self, encoded: Encoded) -> list[Any]:
        args = decode_shown(encoded[0])
        keywords = decode_shown(encoded[1]) if encoded[1] else {}
        if self.volatile:
            names = () if self.signature is None else self.signature.positional_names
            for index, name in enumerate(names[: len(args)]):
                if name in self.volatile:
                    args[index] = None
            args, keywords = _without(self.volatile, [args, keywords])
        return [self.name, args, keywords]

    def reencode(self, recorded: Encoded) -> Encoded:
        """Encode recorded arguments with the current types, which may have gained a field."""
        if self.signature is None:
            return recorded
        return self.signature.encode_call(*self.signature.decode_call(*recorded))

    def decodes_equal(self, recorded: Encoded, asked: Encoded) -> bool:
        """Whether both decode to equal values, as when only the order of a set differs."""
        if self.signature is None:
            return False
        return self.signature.decode_call(*recorded) == self.signature.decode_call(*asked)


def _without(names: frozenset[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without(names, item) for key, item in value.items() if key not in names}
    return [_without(names, item) for item in value] if isinstance(value, list) else value


def show_call(name: str, encoded: Encoded) -> str:
    """Format a call for an error message, with long arguments cut short."""
    args, keywords = encoded
    inside = brief(args, _SHOWN_LENGTH).removeprefix("[").removesuffix("]")
    return f"{name}({inside}{f', {brief(keywords, _SHOWN_LENGTH)}' if keywords else ''})"
