"""Rewriting a pydantic model's core schema, to read values that were stored some time ago."""

import base64
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from driftway.model.payloads.clock_checks import reads_clock
from driftway.model.payloads.current_run import current_run

Schema = dict[str, Any]

SENDING: ContextVar[bool] = ContextVar("sending", default=False)
"""True while a sender validates a value that it is about to store."""

_FUNCTIONS = ("function-after", "function-before", "function-wrap")
_NON_SCHEMA_KEYS = (
    "default",
    "metadata",
    "config",
    "serialization",
    "expected",
    "custom_error_context",
)


def _is_node(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str)


def nodes(part: Any) -> Iterator[Schema]:
    """Yield every node of a schema that takes part in reading JSON."""
    if _is_node(part):
        if not part.get("serialization_exclude"):
            yield part
            for key, inner in part.items():
                if key not in _NON_SCHEMA_KEYS and key != "python_schema":
                    yield from nodes(inner)
    elif isinstance(part, dict | list | tuple):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from nodes(inner)


def rewritten(part: Any, change: Callable[[Schema], Schema]) -> Any:
    """Return a copy of the schema with `change` applied to each node."""
    if _is_node(part):
        node = {
            k: inner if k in _NON_SCHEMA_KEYS else rewritten(inner, change)
            for k, inner in part.items()
        }
        ref = node.pop("ref", None)
        return change(node) | ({"ref": ref} if ref else {})
    if type(part) is dict:
        return {key: rewritten(inner, change) for key, inner in part.items()}
    if type(part) in (list, tuple):
        return type(part)(rewritten(inner, change) for inner in part)
    return part


def clock_check_name(node: Schema) -> str | None:
    """Return the name of the node's clock check: "future", "past" or the name of a validator."""
    if node["type"] not in _FUNCTIONS:
        return node.get("now_op")
    function = node["function"]["function"]
    if not reads_clock(function):
        return None
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def by_turn_time(node: Schema) -> Schema:
    """Make `FutureDate` and similar types compare with the turn's time, which replay repeats.

    Outside a turn only a sender checks them. What activities and clients read, a run has accepted.
    """
    if "now_op" not in node:
        return node
    side = node.pop("now_op")

    def check(value: Any) -> Any:
        run = current_run()
        if run is not None or SENDING.get():
            timestamp = time.time() if run is None else run.time()
            now: Any = datetime.fromtimestamp(timestamp, getattr(value, "tzinfo", None))
            if not isinstance(value, datetime):
                now = now.date()
            if not (value > now if side == "future" else value < now):
                raise ValueError(f"Input should be in the {side}")
        return value

    return after(node, check)


def after(node: Schema, function: Callable[[Any], Any]) -> Schema:
    return {
        "type": "function-after",
        "function": {"type": "no-info", "function": function},
        "schema": node,
    }


def with_any_bytes(node: Schema) -> Schema:
    """Make a node write bytes as base64 if they are not UTF-8, which pydantic would refuse."""

    def write(data: bytes) -> str:
        try:
            return data.decode()
        except UnicodeDecodeError:
            return base64.b64encode(data).decode()

    if node["type"] == "bytes":
        node.setdefault("serialization", {"type": "function-plain", "function": write})
    return node


def already_validated(node: Schema) -> Schema:
    """Stop a clock check from refusing or altering data that it has already accepted.

    The validator still runs, because it may set up private attributes or convert a type.
    """
    if node.pop("now_op", None):
        return node
    validator, kind = node["function"]["function"], node["type"]

    def lenient(value: Any, *rest: Any) -> Any:
        try:
            return validator(value, *rest)
        except Exception:  # A validator may refuse with an error of its own.
            return rest[0](value) if kind == "function-wrap" else value

    def preserving(value: Any, *rest: Any) -> Any:
        if (given := getattr(value, "__pydantic_fields_set__", None)) is None:
            return _unless_altered(value, lenient(value, *rest))
        fields = {name: part for name, part in vars(value).items() if name in given}
        result = lenient(value, *rest)
        held = vars(value)
        held.update({name: _unless_altered(part, held[name]) for name, part in fields.items()})
        return result

    function = preserving if kind == "function-after" else lenient
    return node | {"function": node["function"] | {"function": function}}


def _unless_altered(stored: Any, result: Any) -> Any:
    """Return the validator's result if it has the same JSON, and otherwise the stored value."""
    from pydantic_core import to_json

    if result is stored or to_json(result, fallback=str) == to_json(stored, fallback=str):
        return result
    return stored
