"""Side effects: values that are made once and then read from history."""

import datetime
import decimal
import inspect
import typing
import uuid
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from driftway.model.events import SideEffectRecorded
from driftway.model.payloads.serializer import Serializer

if TYPE_CHECKING:
    from driftway.replay.surface import Surface

SIDE_EFFECT = "a side effect"

# A lambda has no annotation, and these are what lambdas mostly return.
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
def _codec(annotation: Any) -> Serializer:
    return Serializer(annotation, "The result of side_effect")


def side_effect(run: "Surface", fn: Callable[[], Any], annotation: Any) -> Any:
    journal = run.journal
    step = journal.next_step("side_effect()")
    try:
        if annotation is None and inspect.isfunction(fn) and "return" in fn.__annotations__:
            annotation = typing.get_type_hints(fn, include_extras=True)["return"]
        if journal.replaying:
            event = journal.match(SideEffectRecorded, step)
            run.matcher.check_side_effect(event)
        else:
            value = run.reading(SIDE_EFFECT, fn)
            standard = annotation is None and type(value) in _STANDARD.values()
            stored_as: Any = type(value) if standard else annotation or Any
            data = _codec(stored_as).encode(value)
            result_type = type(value).__name__ if standard else None
            event = SideEffectRecorded(step, Raw(data), result_type, run.matcher.origin())
            journal.events.append(event)
        return _codec(annotation or _STANDARD.get(event.result_type or "", Any)).decode(
            event.result
        )
    except Exception as error:
        # Nothing was recorded, so code that caught this error would not replay.
        raise journal.fail(error) from None
