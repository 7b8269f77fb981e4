import math

import msgspec
import pytest

from driftway.model.failures import (
    ActivityError,
    ApplicationError,
    Failure,
    failure_of,
    is_failure,
    storable,
)
from driftway.model.limits import ERROR_TEXT


def stored(error):
    return msgspec.json.decode(msgspec.json.encode(failure_of(error)), type=Failure)


def caused(error, cause):
    error.__cause__ = cause
    return error


def chain(failure):
    return [str(failure), *(chain(failure.cause) if failure.cause else ())]


class CardDeclined(ApplicationError):
    def __init__(self, code):
        self.code = code


def test_whoever_awaits_sees_the_type_message_details_and_cause():
    error = ApplicationError("No funds", retryable=False, details={"code": 51}, type="Declined")
    seen = ActivityError("charge failed", stored(caused(error, KeyError("card")))).cause
    assert (seen.type, str(seen), seen.details) == ("Declined", "No funds", {"code": 51})
    assert seen.retryable is False
    assert seen.__cause__.type == "KeyError"


def test_a_subclass_that_skips_init_is_named_by_its_class():
    failure = stored(CardDeclined(51))
    assert (str(failure), failure.retryable) == ("CardDeclined: 51", True)


def test_the_traceback_is_kept():
    with pytest.raises(ZeroDivisionError) as caught:
        divmod(1, 0)
    assert "divmod(1, 0)" in stored(caught.value).traceback


@pytest.mark.parametrize("details", [object(), math.nan, "a" * 3_000_000], ids=range(3))
def test_details_that_cannot_be_stored_are_reported_and_the_failure_is_kept(details):
    failure = stored(ApplicationError("No funds", details=details))
    assert failure.message.startswith("No funds (Its details")
    assert not failure.details


def test_text_that_postgres_would_refuse_is_escaped():
    failure = stored(ApplicationError("a\0b\udcff", type="T\0"))
    assert str(failure) == r"T\x00: a\x00b\udcff"
    assert r"a\x00b\udcff" in failure.traceback


@pytest.mark.parametrize("filler", ["a", "\0", "\ud800"], ids=ascii)
def test_long_text_keeps_both_ends_within_the_limit(filler):
    text = storable(f"start{filler * ERROR_TEXT}end")
    assert (text[:5], text[-3:]) == ("start", "end")
    assert len(text) <= ERROR_TEXT
    assert storable(text) == text


def test_an_error_whose_str_fails_is_still_stored():
    class BrokenError(Exception):
        def __str__(self):
            raise RuntimeError

    assert str(stored(BrokenError())) == "BrokenError: (the error's __str__ failed)"


def test_a_cycle_of_causes_is_cut_off():
    error = ValueError("again")
    assert chain(stored(caused(error, error))) == ["ValueError: again"] * 9


def test_a_group_of_one_is_its_member():
    assert str(stored(ExceptionGroup("", [ExceptionGroup("", [ValueError("a")])]))) == (
        "ValueError: a"
    )


def test_a_group_names_every_member_and_keeps_the_root_cause_of_the_first():
    first = ActivityError("charge failed", Failure("Declined", "No funds"))
    assert chain(stored(ExceptionGroup("", [first, TimeoutError()]))) == [
        "ExceptionGroup: ActivityError: charge failed; TimeoutError",
        "ActivityError: charge failed",
        "Declined: No funds",
    ]


def test_only_expected_errors_fail_a_run():
    meant = [CardDeclined(1), ActivityError("a"), TimeoutError()]
    assert is_failure(ExceptionGroup("", meant))
    assert not is_failure(ExceptionGroup("", [*meant, ExceptionGroup("", [KeyError()])]))
