import functools
from datetime import date
from typing import NoReturn

import pytest
from msgspec import Raw

from driftway.model.errors import DefinitionError, PayloadError
from driftway.model.payloads.signatures import NO_KEYWORDS, Signature
from tests.model import postponed
from tests.model.samples import Point, User

DAY = date(2026, 1, 2)


def move(point: Point, day: date = DAY, note="", *, by: User | None = None) -> Point: ...


def spread(first: int, /, *points: Point, **days: date) -> NoReturn: ...


def call(fn, *args, **keywords):
    return Signature(fn, "f").decode_call(*Signature(fn, "f").encode_call(args, keywords))


def test_arguments_are_stored_by_position_so_that_a_parameter_can_be_renamed():
    def renamed(where: Point, when: date): ...

    stored = Signature(move, "f").encode_call((), {"day": DAY, "point": Point(1)})
    assert stored == (Raw(b'[{"x":1,"y":0},"2026-01-02"]'), NO_KEYWORDS)
    assert Signature(renamed, "f").decode_call(*stored) == ([Point(1), DAY], {})


def test_keywords_that_have_no_position_keep_their_names_and_types():
    keywords = {"note": "a", "by": User(name="Ada")}
    assert call(move, Point(1), **keywords) == ([Point(1)], keywords)


def test_star_arguments_go_by_their_own_annotations():
    keywords = {"first": DAY, 'odd "name"': DAY}
    assert call(spread, 1, Point(2), Point(3), **keywords) == ([1, Point(2), Point(3)], keywords)


def test_a_function_may_gain_a_parameter_with_a_default():
    assert Signature(move, "f").decode(Raw(b'[{"x":1}]')) == [Point(1)]


def test_a_method_does_not_store_self():
    def handle(self, day: date): ...

    assert Signature(handle, "f", method=True).decode(Raw(b'["2026-01-02"]')) == [DAY]


def test_wrapped_functions_partials_and_callable_objects_keep_their_annotations():
    class Mover:
        def __call__(self, point: Point): ...

    wrapper = functools.wraps(move)(lambda *args: None)
    for fn in (wrapper, functools.cache(move), functools.partial(move, note=""), Mover()):
        assert call(fn, Point(1)) == ([Point(1)], {})


@pytest.mark.parametrize(
    ("args", "keywords", "said"),
    [
        ((), {}, r"do not fit f\(point, day, note, by\): missing .*'point'"),
        ((Point(1), DAY, "", 4), {}, "too many positional arguments"),
        ((Point(1),), {"dya": DAY}, "unexpected keyword argument 'dya'"),
        ((Point(1), 5), {}, "^Argument 'day' of f does not fit"),
        ((Point(1), DAY, DAY), {}, r"^Argument 'note' of f at \$ is date.* Annotate it as date"),
    ],
)
def test_a_wrong_call_names_the_function_and_the_parameter(args, keywords, said):
    with pytest.raises(PayloadError, match=said):
        call(move, *args, **keywords)


@pytest.mark.parametrize("stored", [b"[]", b"[1]", b"{}", b"[", b"[" * 100_000], ids=range(5))
def test_stored_arguments_that_do_not_fit_are_a_payload_error(stored):
    with pytest.raises(PayloadError, match=r" f\b"):
        Signature(move, "f").decode(Raw(stored))


def test_positions_and_keywords_share_one_size_limit(small_payloads):
    half = "a" * (small_payloads // 2)
    with pytest.raises(PayloadError, match=r"^The arguments of f.*over the limit"):
        call(lambda a, *, b: None, half, b=half)


def test_a_wrong_result_names_the_function():
    with pytest.raises(PayloadError, match=r"^The result of f does not fit"):
        Signature(move, "f").result.encode(None)


def test_postponed_annotations_are_resolved():
    trip = postponed.Trip(DAY, postponed.Trip(DAY, postponed.Stay(2)))
    assert call(postponed.plan, trip, [DAY]) == ([trip, [DAY]], {})
    assert Signature(postponed.plan, "f").result.decode(b'{"nights":1}') == postponed.Stay(1)


@pytest.mark.parametrize("fn", [postponed.charge, postponed.bill])
def test_a_name_imported_only_for_type_checkers_is_refused_with_the_cure(fn):
    with pytest.raises(DefinitionError, match=r" of f .*'Decimal'.*outside `if TYPE_CHECKING`"):
        Signature(fn, "f")
