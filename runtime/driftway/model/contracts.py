"""Contracts: what stored data and other programs rely on in a workflow or an activity.

Workers store them, so this is a stored format, and a new field needs a default.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from driftway.model.payloads.fitting import Fitter
from driftway.model.payloads.serializer import decode_shown
from driftway.model.payloads.shapes import Default, NamedType, Shape

ParameterKind = Literal["positional", "keyword", "*args", "**kwargs"]


class Parameter(Struct, frozen=True, omit_defaults=True):
    name: str
    shape: Shape
    default: Default | None = None
    kind: ParameterKind = "positional"

    @property
    def required(self) -> bool:
        return self.default is None and self.kind in ("positional", "keyword")


class Function(Struct, frozen=True, omit_defaults=True):
    """The signature of a workflow's body, a handler or an activity."""

    parameters: tuple[Parameter, ...]
    result: Shape
    queue: str | None = None
    """The queue that a workflow or an activity declares."""
    progress: Shape | None = None
    """The type as which an activity reads its heartbeat progress."""

    def positional_shapes(self) -> Iterator[Shape]:
        """Yield the shape of each positional argument in turn. With `*args`, there is no end."""
        for parameter in self.parameters:
            if parameter.kind == "positional":
                yield parameter.shape
            elif parameter.kind == "*args":
                yield from itertools.repeat(parameter.shape)

    def at(self, position: int) -> Parameter | None:
        """Return the parameter that takes the positional argument with this index."""
        for index, parameter in enumerate(self.parameters):
            if parameter.kind == "*args" or (parameter.kind == "positional" and index == position):
                return parameter
        return None

    def named(self, name: str) -> Parameter | None:
        """Return the parameter that takes the keyword argument with this name."""
        for parameter in self.parameters:
            if parameter.kind == "**kwargs" or (
                parameter.kind != "*args" and parameter.name == name
            ):
                return parameter
        return None

    def misfit(
        self, fitter: Fitter, values: Sequence[object], keywords: Mapping[str, object] = {}
    ) -> str | None:
        """Return why these parsed arguments cannot fit, or None if they could."""
        for position, value in enumerate(values):
            if (parameter := self.at(position)) is None:
                return f"it takes at most {position} arguments, and got {len(values)}"
            if found := fitter.misfit(parameter.shape, value):
                return f"the argument {parameter.name}{found}"
        for name, value in keywords.items():
            if (parameter := self.named(name)) is None:
                return f"it has no parameter {name!r:.60}"
            if found := fitter.misfit(parameter.shape, value):
                return f"the argument {name:.60}{found}"
        for position, parameter in enumerate(self.parameters):
            if parameter.kind == "positional" and position < len(values):
                if parameter.name in keywords:
                    return f"the argument {parameter.name} is given twice"
            elif parameter.required and parameter.name not in keywords:
                return f"the argument {parameter.name} is missing"
        return None


class Contract(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The signatures of one workflow and of what it calls, or of one activity alone.

    Equal code gives equal JSON, in any process.

    ```python
    contract = define(Checkout).contract
    print([parameter.name for parameter in contract.signals["approve"].parameters])
    ```
    """

    body: Function | None = None
    """None in the contract of an activity."""
    signals: dict[str, Function] = {}
    updates: dict[str, Function] = {}
    queries: dict[str, Function] = {}
    activities: dict[str, Function] = {}
    children: dict[str, Function] = {}
    types: dict[str, NamedType] = {}
    """The classes that the signatures refer to, by name."""

    def handlers(self, kind: Literal["signal", "update", "query"]) -> dict[str, Function]:
        return {"signal": self.signals, "update": self.updates, "query": self.queries}[kind]

    def accepts(self, kind: Literal["signal", "update"], name: str, args: Raw) -> bool:
        """Whether it has a handler of this name that the arguments could fit."""
        handler = self.handlers(kind).get(name)
        return handler is not None and misfit(self, handler, args) is None

    def as_task(self, name: str) -> "Contract":
        """Given an activity's contract, return that of the plain task which runs it."""
        return msgspec.structs.replace(self, body=self.activities[name])

    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:32]


class StoredContract(Struct, frozen=True, kw_only=True):
    """A contract that workers have loaded. One fingerprint may have had several."""

    kind: Literal["workflow", "activity"]
    name: str
    fingerprint: str
    """Empty for an activity."""
    marker: str
    """The compatibility marker of those workers, or empty."""
    first_loaded_at: float
    loaded_at: float
    """When a worker last loaded it, in seconds since the epoch."""
    contract: Contract

    def loaded_by(self, time: float) -> float:
        """Return the last known time, up to `time`, at which a worker loaded it."""
        return next((at for at in (self.loaded_at, self.first_loaded_at) if at <= time), -math.inf)


def contracts_in_force(
    stored: Sequence[StoredContract], fingerprint: str | None, marker: str, times: Sequence[float]
) -> list[StoredContract | None]:
    """Return the contract in force at each turn of a run, followed by the one in force now.

    History names only the definition that took the first turn. Each later turn is attributed to
    the contract that workers with the run's marker had loaded last. None means that it is unknown.
    """

    born_at = times[0] if times else math.inf
    marked = [found for found in stored if found.marker == marker] or stored
    own = [found for found in stored if found.fingerprint == fingerprint] if times else marked
    first = max(own, key=lambda found: found.loaded_by(born_at), default=None)
    later = [found for found in marked if found.loaded_at > born_at]
    in_force = [first]
    for time in (*times[1:], math.inf) if times else ():
        loaded = [found for found in later if found.loaded_by(time) > born_at]
        in_force.append(max(loaded, key=lambda found: found.loaded_by(time), default=first))
    return in_force


def misfit(contract: Contract, function: Function, args: Raw) -> str | None:
    """Return why a JSON array of arguments cannot fit a function of the contract, or None.

    No user code runs, so arguments that could fit may still be refused by a validator.

    ```python
    reason = misfit(contract, contract.signals["approve"], Raw(b'["Ada"]'))
    ```
    """
    return function.misfit(Fitter(contract.types), decode_shown(args))
