import math
from datetime import timedelta
from uuid import UUID

import pytest

from driftway.model.errors import UsageError
from driftway.model.names import (
    check_duration,
    check_marker,
    check_name,
    check_queue,
    check_timeout,
)


@pytest.mark.parametrize(
    "typed", [" Pub 7\r\n", "\ufeffPub 7", "\xa0Pub 7\u200b ", " \ufeff Pub 7"]
)
def test_a_name_loses_what_pasting_added_and_keeps_its_case(typed):
    assert check_name(typed, "id") == "Pub 7"


@pytest.mark.parametrize("name", ["a" * 255, "заказ/7", "o'; DROP--", "{a}*", "👩\u200d💻"])
def test_any_printable_text_is_a_name(name):
    assert check_name(name, "id") == name


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (UUID(int=1), r"not UUID. Convert it with str\(\)"),
        (" \ufeff", "is empty"),
        ("a" * 256, "256 characters. The limit is 255"),
        *((f"a{odd}b", "Remove it") for odd in "\0\n\x1b\x85\u2028\u202e\u200b\ufeff\ud800"),
    ],
    ids=lambda part: f"{part!a:.20}",
)
def test_a_bad_name_is_refused_in_text_that_is_safe_to_print(name, said):
    with pytest.raises(UsageError, match=f"^The id .*{said}") as caught:
        check_name(name, "id")
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("check", [check_queue, check_marker])
def test_a_queue_or_compatibility_marker_has_no_reserved_characters(check):
    assert check(" v1.2+build_7 ") == "v1.2+build_7"
    for name in ("a,b", "{a", "a}", "*", "a b"):
        with pytest.raises(UsageError, match="Use no comma"):
            check(name)


def test_a_duration_is_seconds_or_a_timedelta():
    assert check_duration(90, "wait") == check_duration(timedelta(minutes=1.5), "wait") == 90.0
    assert check_duration(0, "wait", allow_zero=True) == 0
    assert check_timeout(None) is None


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, timedelta.max, True, "30", None])
def test_a_bad_duration_is_refused(value):
    with pytest.raises(UsageError, match=r"^The wait "):
        check_duration(value, "wait")
