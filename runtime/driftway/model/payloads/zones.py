"""What ISO 8601 text leaves out of a datetime or a time: its time zone and its fold."""

import importlib
import re
from contextlib import suppress
from datetime import UTC, datetime, time, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec import Struct

# dateutil shows the file that it read a zone from only in its repr.
_dateutil_file = re.compile(r"tzfile\('(?:.*/zoneinfo/)?(\w[\w/+-]*)'\)").fullmatch


class Zone(Struct, frozen=True, omit_defaults=True):
    key: str | None = None
    """The IANA name, such as `Europe/Berlin`."""
    name: str | None = None
    """The name of a fixed offset that has one, such as `astimezone()` returns."""
    fold: int = 0
    pytz: bool = False
    """The zone is pytz's, whose arithmetic keeps the offset where `ZoneInfo` adjusts it."""


def zone_of(moment: datetime | time) -> Zone | None:
    """Return what the ISO 8601 text would lose, or None if it loses nothing."""
    tz: Any = moment.tzinfo
    key = name = None
    if isinstance(tz, ZoneInfo):
        key = tz.key
    elif type(tz) is timezone:
        if tz is not UTC and tz.tzname(None) != timezone(tz.utcoffset(None)).tzname(None):
            name = tz.tzname(None)
    elif _is_pytz(moment):
        # Arithmetic can leave an offset that the zone does not have then. Only that is stored.
        if tz.utcoffset(None) is None and tz.normalize(moment).utcoffset() == moment.utcoffset():
            return Zone(tz.zone, fold=moment.fold, pytz=True)
    elif tz is not None:
        key = _dateutil_key(tz)
    return Zone(key, name, moment.fold) if key or name or moment.fold else None


def _is_pytz(moment: datetime | time) -> bool:
    return isinstance(moment, datetime) and type(moment.tzinfo).__module__.startswith("pytz")


def _dateutil_key(tz: tzinfo) -> str | None:
    if found := _dateutil_file(repr(tz)):
        with suppress(ZoneInfoNotFoundError):
            return ZoneInfo(found[1]).key
    return None


def has_unstorable_zone(moment: datetime | time) -> bool:
    """Return whether the offset follows rules that have no name, as in a custom `tzinfo`."""
    tz = moment.tzinfo
    if tz is None or (isinstance(tz, ZoneInfo) and tz.key) or tz.utcoffset(None) is not None:
        return False
    # dateutil's local zone, which boto3 returns, is stored as an offset, as `astimezone()` is.
    is_local = isinstance(moment, datetime) and repr(tz) == "tzlocal()"
    return not (is_local or _is_pytz(moment) or _dateutil_key(tz))


def in_zone(moment: Any, zone: Zone) -> Any:
    """Return a decoded datetime or time with its zone and fold put back."""
    offset, tz = moment.utcoffset(), moment.tzinfo
    if zone.pytz:
        with suppress(ImportError):  # Without pytz, the fixed offset has the same arithmetic.
            moment = moment.astimezone(importlib.import_module("pytz").timezone(zone.key))
        return moment.replace(fold=zone.fold)
    if zone.key:
        tz = ZoneInfo(zone.key)
    elif zone.name and offset is not None:
        tz = timezone(offset, zone.name)
    zoned = moment.replace(tzinfo=tz, fold=zone.fold)
    if isinstance(moment, datetime) and offset is not None and zoned.utcoffset() != offset:
        return moment.astimezone(tz)  # The zone's rules have changed since, so keep the instant.
    return zoned
