"""Computing a schedule's ticks."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driftway.client import UsageError
from driftway.model.ticks import timing_of

NOW = datetime(2040, 1, 1, 12, 0, 0, 300_000, UTC)
CHANGES = [datetime(2040, 3, 25, 1, tzinfo=UTC), datetime(2040, 10, 28, 1, tzinfo=UTC)]
TIMINGS = [
    *(
        timing_of(cron, "Europe/Berlin", None, NOW)
        for cron in ("30 2 * * *", "0,30 2,3 * * *", "*/20 * * * *", "*/15 2 * * *", "@hourly")
    ),
    timing_of(None, None, 1234.567, NOW),
]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sampled_from(TIMINGS), st.sampled_from(CHANGES), st.floats(-3, 3))
def test_the_ticks_are_the_same_from_wherever_they_are_counted(timing, change, hours):
    now = change + timedelta(hours=hours)
    ticks = [timing.after(change - timedelta(days=2))]
    while ticks[-1] <= now:
        ticks.append(timing.after(ticks[-1]))
    assert timing.after(now) == ticks[-1]
    assert timing.latest(ticks[0], now) == ticks[-2]


def test_the_latest_of_centuries_of_ticks_is_found_without_counting_them():
    timing, now = timing_of("* * * * *", None, None, NOW), NOW.replace(year=2900)
    assert timing.latest(timing.after(NOW), now) == now.replace(microsecond=0)


def test_timing_as_people_type_it():
    clean = timing_of("0 0 * * *", "America/New_York", None, NOW)
    assert timing_of("\ufeff 0\t0  * * *\r\n", " america/new york ", None, NOW) == clean
    assert timing_of("@Daily", "AMERICA/NEW_YORK", None, NOW) == clean


@pytest.mark.parametrize(
    ("cron", "zone", "every", "cause"),
    [
        (None, None, None, "either a cron expression or an interval"),
        ("* * * * *", None, 5, "either a cron expression or an interval"),
        ("0 0 0 * * *", None, None, "five fields"),
        ("61 * * * *", None, None, "bad minute"),
        ("0 0 30 2 *", None, None, "bad day-of-month"),
        ("0 0 */20 * MON#2", None, None, "matches no date"),
        ("* * * * *", "Mars/Olympus", None, "no time zone"),
        ("* * * * *", "localtime", None, "no time zone"),
        (None, "UTC", 5, "An interval has no time zone"),
        (None, None, 0.01, "0.1 s or more"),
        (None, None, float("nan"), "more than zero"),
    ],
)
def test_bad_timing_names_the_cause(cron, zone, every, cause):
    with pytest.raises(UsageError, match=cause):
        timing_of(cron, zone, every, NOW).after(NOW)
