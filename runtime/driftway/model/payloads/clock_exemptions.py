"""Exempting records that were already accepted from validators that read the clock.

Such a validator, for example "the date must be in the future", is called a clock check. A sender
validates a value in full before it stores it. Suppose that a run receives a valid booking, and
passes it to an activity after its date: the check would now fail. A record is therefore exempt from
its clock checks while it equals one that this process has decoded and still holds.
"""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from driftway.model.payloads.clock_checks import POST_INIT, post_init_reads_clock
from driftway.model.payloads.pydantic_models import clock_checks_of, is_model
from driftway.model.payloads.values import SCALARS, members_of, sort_key

RecordKey = tuple[type, int]

_decoded: dict[int, tuple[weakref.ref[Any], RecordKey]] = {}


def checks_on(record: Any) -> frozenset[str]:
    """Return the names of the clock checks of a record's class."""
    cls = record.__class__
    if is_model(cls):
        return clock_checks_of(cls)
    return frozenset([POST_INIT] if post_init_reads_clock(cls) else [])


def checked_records(value: Any) -> Iterator[Any]:
    """Yield the records in a value that have clock checks, each before those inside it."""
    if checks_on(value):
        yield value
    for _, member in members_of(value):
        if type(member) not in SCALARS:
            yield from checked_records(member)


def record_key(record: Any) -> RecordKey:
    return record.__class__, hash(sort_key(record))


def remember_decoded(value: Any) -> None:
    for record in checked_records(value):
        # A class with slots may not allow weak references, and a user's serializer may raise.
        with suppress(Exception):
            _remember(record)


def _remember(record: Any) -> None:
    address, forget = id(record), _decoded.pop
    _decoded[address] = weakref.ref(record, lambda _: forget(address, None)), record_key(record)


def accepted_keys() -> set[RecordKey]:
    return {key for _, key in _decoded.copy().values()}
