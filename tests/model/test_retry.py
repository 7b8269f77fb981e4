import math
from datetime import timedelta

import msgspec
import pytest

from driftway.model.errors import UsageError
from driftway.model.retry import DEFAULT_POLICY, ActivityPolicy, Retry


def delays(retry, count):
    return [retry.policy().delay_after(attempt) for attempt in range(1, count + 1)]


def test_by_default_there_are_five_attempts_with_doubling_waits():
    assert delays(Retry(), 6) == [0.5, 1, 2, 4, None, None]


def test_waits_stop_growing_at_max_delay():
    assert delays(Retry(initial_delay=1, backoff=3, max_delay=5), 4) == [1, 3, 5, 5]


def test_a_long_first_wait_is_not_cut_short_by_a_cap_that_nobody_asked_for():
    assert delays(Retry(initial_delay=timedelta(hours=1)), 2) == [3600, 3600]


@pytest.mark.parametrize(("first", "later"), [(1, 300), (0, 0)])
def test_retrying_for_ever_does_not_overflow(first, later):
    assert Retry(max_attempts=None, initial_delay=first).policy().delay_after(10**6) == later


@pytest.mark.parametrize(
    "given", [KeyError, "KeyError", [" KeyError "], {KeyError}, iter([KeyError])]
)
def test_non_retryable_takes_classes_or_names_alone_or_together(given):
    assert Retry(non_retryable=given).policy().non_retryable == ("KeyError",)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("max_attempts", value) for value in (0, 2.5, True, "3")),
        *(("backoff", value) for value in (0.5, math.nan, "2", None)),
        *(("non_retryable", value) for value in ([KeyError()], [int], None, [""])),
        ("initial_delay", -1),
        ("max_delay", math.inf),
    ],
)
def test_a_bad_option_is_refused_by_name(option, value):
    with pytest.raises(UsageError, match=option):
        Retry(**{option: value})


def test_the_defaults_that_history_leaves_out_never_change():
    assert Retry().policy() == DEFAULT_POLICY
    assert msgspec.json.encode(DEFAULT_POLICY) == b"{}"
    assert msgspec.json.decode(b"{}", type=ActivityPolicy) == ActivityPolicy(5, 0.5, 2.0, 300.0, ())
