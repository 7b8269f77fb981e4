"""What ISO 8601 text leaves out of a datetime or a time: its zone and its fold."""

from datetime import UTC, datetime, time, timezone
from typing import Any
from zoneinfo import ZoneInfo

from msgspec import Struct


class Zone(Struct, frozen=True, omit_defaults=True):
    key: str | None = None
    """Of a `ZoneInfo`."""
    name: str | None = None
    """Of a fixed offset that has one, such as `astimezone()` gives."""
    fold: int = 0


def zone_of(moment: datetime | time) -> Zone | None:
    """None if the text says everything."""
    tz, key, name = moment.tzinfo, None, None
    if isinstance(tz, ZoneInfo):
        key = tz.key
    elif tz is not UTC and type(tz) is timezone:
        given = tz.tzname(None)
        name = None if given == timezone(tz.utcoffset(None)).tzname(None) else given
    return Zone(key, name, moment.fold) if key or name or moment.fold else None


def has_foreign_zone(moment: datetime | time) -> bool:
    """Whether its offset follows rules that cannot be stored by name, as dateutil's do."""
    tz = moment.tzinfo
    if tz is None or (isinstance(tz, ZoneInfo) and tz.key):
        return False
    return tz.utcoffset(None) is None


def in_zone(moment: Any, zone: Zone) -> Any:
    offset, tz = moment.utcoffset(), moment.tzinfo
    if zone.key:
        tz = ZoneInfo(zone.key)
    elif zone.name and offset is not None:
        tz = timezone(offset, zone.name)
    zoned = moment.replace(tzinfo=tz, fold=zone.fold)
    if isinstance(moment, datetime) and offset is not None and zoned.utcoffset() != offset:
        return moment.astimezone(tz)  # The zone's rules have changed since. The instant is kept.
    return zoned
