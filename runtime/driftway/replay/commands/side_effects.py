"""Side effects: functions that run once in a live turn, and whose result replay reuses."""

import datetime
import decimal
import inspect
import typing
import uuid
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from msgspec import Raw

from driftway.model.events import SideEffectRecorded
from driftway.model.payloads.serializer import Serializer
from driftway.replay.commands.journal import Journal
from driftway.replay.commands.matching import CallMatcher
from driftway.replay.state import ExecutionState

SIDE_EFFECT = "a side effect"
"""The value of `ExecutionState.read_only` while a side effect runs. It turns the guards off."""

# A lambda has no annotation, so for these common results the event names the type.
_STANDARD: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        bytes,
        datetime.date,
        datetime.datetime,
        datetime.time,
        datetime.timedelta,
        decimal.Decimal,
        uuid.UUID,
    )
}


@lru_cache(maxsize=256)
def _serializer(annotation: Any) -> Serializer:
    return Serializer(annotation, "The result of side_effect")


def run_side_effect(
    state: ExecutionState,
    journal: Journal,
    matcher: CallMatcher,
    fn: Callable[[], Any],
    annotation: Any,
) -> Any:
    step = state.next_step("side_effect()")
    try:
        if annotation is None and inspect.isfunction(fn) and "return" in fn.__annotations__:
            annotation = typing.get_type_hints(fn, include_extras=True)["return"]
        if state.replaying:
            event = journal.match(SideEffectRecorded, step)
            matcher.check_side_effect(event)
        elif (stub := state.deployment.stub_side_effect) is not None:
            origin = matcher.origin()
            made_up = state.call_read_only(
                SIDE_EFFECT, stub, origin, _serializer(annotation or Any)
            )
            event = SideEffectRecorded(step, *made_up, origin)
            state.record(event)
        else:
            value = state.call_read_only(SIDE_EFFECT, fn)
            standard = annotation is None and type(value) in _STANDARD.values()
            stored_as: Any = type(value) if standard else annotation or Any
            data = _serializer(stored_as).encode(value)
            result_type = type(value).__name__ if standard else None
            event = SideEffectRecorded(step, Raw(data), result_type, matcher.origin())
            state.record(event)
        return _serializer(annotation or _STANDARD.get(event.result_type or "", Any)).decode(
            event.result
        )
    except Exception as error:
        # Nothing was recorded, so code that caught this error would not replay.
        raise state.fail(error) from None
