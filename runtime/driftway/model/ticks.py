"""Computing a schedule's ticks, which are the times at which it starts runs."""

from bisect import bisect_right
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Final, Literal
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from msgspec import Struct

from driftway.model.errors import UsageError
from driftway.model.names import Duration, check_duration, check_name, trim

Overlap = Literal["allow", "skip", "wait"]
Missed = Literal["all", "latest", "skip"]

SHORTEST_INTERVAL: Final = 0.1
LATE: Final = timedelta(minutes=1)
"""With `missed="skip"`, a tick that is overdue by more than this starts no run."""

_MILLISECOND = timedelta(milliseconds=1)
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_CRON_HINT = "Give minute, hour, day of month, month and day of week, as in '30 6 * * MON-FRI'."


class Timing(Struct, frozen=True):
    """When a schedule ticks: by `cron` and `time_zone`, or by `every`. All times are in UTC."""

    cron: str | None
    time_zone: str | None
    every: float | None
    created_at: datetime
    """Intervals are counted from this second, so they never drift."""

    def after(self, moment: datetime) -> datetime:
        """Return the first tick that is later than `moment`."""
        if self.every is not None:
            origin, step = self.created_at.replace(microsecond=0), timedelta(seconds=self.every)
            return origin + ((moment - origin) // step + 1) * step
        assert self.cron is not None and self.time_zone is not None
        # In the hour that repeats when clocks go back, cronsim may first yield a time in the past.
        for local in CronSim(self.cron, moment.astimezone(ZoneInfo(self.time_zone))):
            if (tick := local.astimezone(UTC)) > moment:
                return tick
        raise UsageError(f"The cron expression {self.cron!r} matches no date. Check its days.")

    def latest(self, tick: datetime, now: datetime) -> datetime:
        """Return the last tick between `tick` and `now`, by binary search."""
        if self.after(tick) > now:
            return tick
        span = range((now - tick) // _MILLISECOND + 1)
        passed = bisect_right(span, now, key=lambda n: self.after(tick + n * _MILLISECOND))
        return tick + passed * _MILLISECOND


def timing_of(
    cron: str | None, time_zone: str | None, every: Duration | None, now: datetime
) -> Timing:
    """Validate a schedule's timing options, or raise `UsageError`."""
    if (cron is None) == (every is None):
        raise UsageError("A schedule needs either a cron expression or an interval. Give one.")
    if every is None:
        return Timing(_check_cron(cron, now), _check_zone(time_zone or "UTC"), None, now)
    if time_zone is not None:
        raise UsageError("An interval has no time zone. Drop it, or give a cron expression.")
    seconds = check_duration(every, "interval")
    if seconds < SHORTEST_INTERVAL:
        raise UsageError(f"The interval is {seconds:g} s. Make it {SHORTEST_INTERVAL} s or more.")
    return Timing(None, None, round(seconds, 3), now)


def _check_cron(given: object, now: datetime) -> str:
    spaced = " ".join(trim(given).split()) if isinstance(given, str) else given
    text = check_name(spaced, "cron expression")
    text = _ALIASES.get(text.lower(), text)
    # Other tools put a sixth field first, for seconds, or last, for years.
    if len(text.split()) != 5:
        raise UsageError(f"The cron expression {text!r} does not have five fields. {_CRON_HINT}")
    try:
        CronSim(text, now)
    except CronSimError as error:
        cause = str(error).lower()
        raise UsageError(f"The cron expression {text!r} has a {cause}. {_CRON_HINT}") from None
    return text


@cache
def _zones() -> dict[str, str]:
    # `localtime` is whatever each worker's machine is set to.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def _check_zone(given: object) -> str:
    name = check_name(given, "time zone")
    if (zone := _zones().get(name.lower().replace(" ", "_"))) is None:
        raise UsageError(f"There is no time zone {name!r}. Use an IANA name, such as Europe/Oslo.")
    return zone
