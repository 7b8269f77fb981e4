"""Encoding and decoding a function's arguments and result, guided by its annotations."""

import asyncio
import functools
import inspect
import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from driftway.model.errors import DefinitionError, PayloadError
from driftway.model.payloads.serializer import (
    UNRESOLVED,
    Serializer,
    check_size,
    encode_untyped,
    join_args,
    one_line,
)

T = TypeVar("T")

NO_KEYWORDS = Raw()

_split_args = msgspec.json.Decoder(list[Raw]).decode
_split_keywords = msgspec.json.Decoder(dict[str, Raw]).decode


def _annotations(fn: Callable[..., Any], name: str) -> dict[str, Any]:
    while isinstance(fn, functools.partial):
        fn = fn.func
    if not inspect.isroutine(inspect.unwrap(fn)):
        fn = type(fn).__call__
    try:
        return typing.get_type_hints(fn, include_extras=True)
    except Exception as error:  # An annotation that is a string is code, and is run.
        raise DefinitionError(
            f"An annotation of {name} cannot be resolved: {one_line(error)}. {UNRESOLVED}"
        ) from None


class Signature:
    """The serializers of one workflow, activity or handler, built once from its annotations.

    Arguments are stored by position, as a JSON array, so renaming a parameter is safe.
    """

    def __init__(self, fn: Callable[..., Any], name: str, *, method: bool = False) -> None:
        self.name = name
        hints = _annotations(fn, name)
        parameters = list(inspect.signature(fn).parameters.values())[method:]
        self._signature = inspect.Signature(parameters)
        self.parameters = [p.replace(annotation=hints.get(p.name, Any)) for p in parameters]
        self.positional_names: list[str] = []
        self._positional: list[Serializer] = []
        self._keywords: dict[str, Serializer] = {}
        self._var_positional: Serializer | None = None
        self._var_keyword: Serializer | None = None
        self._required_count = 0
        self._needs_keywords = False
        for parameter in parameters:
            serializer = Serializer(
                hints.get(parameter.name, Any), f"Argument {parameter.name!r} of {name}"
            )
            required = parameter.default is Parameter.empty
            if parameter.kind is Parameter.VAR_POSITIONAL:
                self._var_positional = serializer
            elif parameter.kind is Parameter.VAR_KEYWORD:
                self._var_keyword = serializer
            elif parameter.kind is Parameter.KEYWORD_ONLY:
                self._keywords[parameter.name] = serializer
                self._needs_keywords |= required
            else:
                if parameter.kind is not Parameter.POSITIONAL_ONLY:
                    self._keywords[parameter.name] = serializer
                self.positional_names.append(parameter.name)
                self._positional.append(serializer)
                self._required_count += required
        returns = hints.get("return", Any)
        if typing.get_origin(returns) in (Awaitable, Coroutine, asyncio.Future, asyncio.Task):
            returns = (Any, *typing.get_args(returns))[-1]  # The awaited value is stored.
        never = returns in (typing.NoReturn, typing.Never)
        self.result = Serializer(Any if never else returns, f"The result of {name}")
        kind = typing.get_origin(returns) or returns
        self.may_return_sequence = kind in (Any, list, tuple, Sequence, Iterable)

    def _bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **keywords)
        except TypeError as error:
            takes = ", ".join(self._signature.parameters)
            raise PayloadError(f"The arguments do not fit {self.name}({takes}): {error}.") from None

    def _serializers(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Serializer]:
        serializers = self._positional
        if (
            keywords
            or self._needs_keywords
            or not self._required_count <= len(args) <= len(serializers)
        ):
            self._bind(args, keywords)
            if self._var_positional is not None:
                return serializers + [self._var_positional] * (len(args) - len(serializers))
        return serializers

    def _keyword(self, name: str) -> Serializer:
        serializer = self._keywords.get(name, self._var_keyword)
        assert serializer is not None, "the arguments were bound first"
        return serializer

    def _split(self, split: Callable[[Raw], T], data: Raw) -> T:
        try:
            return split(data)
        except (msgspec.DecodeError, RecursionError) as error:
            raise PayloadError(
                f"The arguments of {self.name} cannot be read: {one_line(error)}. "
                "Send them as a JSON array."
            ) from None

    def encode(self, args: Sequence[Any], keywords: Mapping[str, Any] = {}) -> Raw:
        serializers = self._serializers(args, keywords)
        return join_args([c.encode(v) for c, v in zip(serializers, args, strict=False)], self.name)

    def encode_call(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Raw, Raw]:
        """Return the positional arguments, and the keywords that could not be made positional."""
        if keywords:
            bound = self._bind(args, keywords)
            args, keywords = bound.args, bound.kwargs
        positional = self.encode(args, keywords)
        if not keywords:
            return positional, NO_KEYWORDS
        named = b"{%b}" % b",".join(
            encode_untyped(name, f"A keyword of {self.name}")
            + b":"
            + self._keyword(name).encode(value)
            for name, value in keywords.items()
        )
        check_size(bytes(positional) + named, f"The arguments of {self.name}")
        return positional, Raw(named)

    def decode(self, args: Raw, keywords: Mapping[str, Raw] = {}) -> list[Any]:
        parts = self._split(_split_args, args)
        return [
            c.decode(p) for c, p in zip(self._serializers(parts, keywords), parts, strict=False)
        ]

    def decode_call(self, args: Raw, keywords: Raw) -> tuple[list[Any], dict[str, Any]]:
        if not keywords:
            return self.decode(args), {}
        named = self._split(_split_keywords, keywords)
        positional = self.decode(args, named)
        return positional, {name: self._keyword(name).decode(raw) for name, raw in named.items()}
