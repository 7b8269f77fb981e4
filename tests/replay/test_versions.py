import asyncio

import pytest

from driftway.model import events as ev
from driftway.workflow import (
    DEFAULT_VERSION,
    Workflow,
    deprecate_patch,
    get_version,
    patched,
    query,
)
from tests.replay.publication import A, B, Deprecated, Unguarded
from tests.replay.support import block_of, line_at, load_module, work

OLD = ["reserve_slot paper", "publish paper"]
NEW = ["validate_submission paper", *OLD]


def approve(run):
    run.finish().signal("decide")
    assert run.finish().result is None
    return run.called


def test_run_waiting_under_the_old_code_finishes_without_the_change(start):
    run = start(A, "paper").finish().deploy(B)
    assert (approve(run), run.markers) == (OLD, {})


def test_new_run_records_its_marker_and_then_validates(start):
    run = start(B, "paper")
    assert run.events[1] == ev.VersionMarkerRecorded("validate-submission-v1", 1, -1, 1, "patched")
    assert approve(run) == NEW


def test_invalid_submission_fails_with_nothing_to_release(start):
    run = start(B, "paper")
    run.fail("validate_submission")
    assert (run.closing.failure.type, run.called) == ("ActivityError", NEW[:1])


def test_unguarded_step_blocks_naming_both_commands_until_the_rollback(start):
    run = start(A, "paper").finish().deploy(Unguarded)
    block = block_of(run.signal, "decide")
    assert (block.error, line_at(block)) == (
        "NondeterminismError",
        "await validate_submission(title)",
    )
    assert "history has reserve_slot, the code asked for validate_submission" in block.message
    assert "patched()" in block.message
    assert approve(run.deploy(A)) == OLD


def test_old_code_cannot_move_a_run_with_a_marker_and_new_code_finishes_it(start):
    run = start(B, "paper").deploy(A)
    assert "'validate-submission-v1'" in block_of(run.finish).message
    assert approve(run.deploy(B)) == NEW


def test_patch_can_be_deprecated_restored_and_removed(start):
    run = start(B, "paper").deploy(Deprecated)
    assert approve(run) == NEW
    for later in (B, Unguarded):
        run = start(Deprecated, "paper")
        assert run.of(ev.VersionMarkerRecorded) == [
            ev.VersionMarkerRecorded("validate-submission-v1", 1, 1, 1, "deprecate_patch")
        ]
        assert approve(run.deploy(later)) == NEW
    assert approve(start(Unguarded, "paper").deploy(Deprecated)) == NEW


def test_patch_deprecated_too_early_says_so(start):
    block = block_of(start(A, "paper").deploy(Deprecated).finish)
    assert "'validate-submission-v1' was deprecated too early" in block.message
    assert line_at(block) == "await validate_submission(title)"


class Priced(Workflow):
    """Asks in its second turn, so that a deploy can come before the call or after it."""

    version = None

    @query
    def seen(self):
        return self.version

    async def handle(self):
        await work("before")
        self.version = self.ask()
        await work("after")
        return self.version

    def ask(self):
        return "no call"


class UpTo1(Priced):
    def ask(self):
        return get_version("pricing", DEFAULT_VERSION, 1)


class UpTo2(Priced):
    def ask(self):
        return get_version("pricing", DEFAULT_VERSION, 2)


class UpTo2Edited(Priced):
    def ask(self):
        return int(get_version("pricing", DEFAULT_VERSION, 2))


class From1(Priced):
    def ask(self):
        return get_version("pricing", 1, 2)


class Only2(Priced):
    def ask(self):
        return get_version("pricing", 2, 2)


class OnlyDefault(Priced):
    def ask(self):
        return get_version("pricing", DEFAULT_VERSION, DEFAULT_VERSION)


class InFlight(Priced):
    def ask(self):
        return get_version("pricing", DEFAULT_VERSION, 2, in_flight=True)


def past_the_call(run):
    run.complete("work", "before")
    return run


@pytest.mark.parametrize(
    ("born", "passes_under", "version", "marked"),
    [
        (UpTo2, UpTo2, 2, True),
        (UpTo1, UpTo1, 1, True),
        (Priced, UpTo2, -1, False),
        (Priced, Priced, -1, False),
        (UpTo2Edited, UpTo2, 2, True),
        (UpTo1, UpTo2, 1, True),
        (UpTo2, UpTo1, 1, True),
        (UpTo1, Only2, 2, True),
        (Priced, InFlight, 2, True),
    ],
)
def test_version_follows_the_run_and_queries_agree(start, born, passes_under, version, marked):
    run = past_the_call(start(born).deploy(passes_under)).deploy(UpTo2)
    rows = list(run.rows)
    assert run.query("seen") == version
    assert run.rows == rows
    assert run.finish().result == version
    assert run.markers == ({"pricing": version} if marked else {})


def test_in_flight_does_not_reach_a_run_that_has_passed_the_call(start):
    assert past_the_call(start(Priced)).deploy(InFlight).finish().result == -1


@pytest.mark.parametrize(("born", "passed"), [(OnlyDefault, True), (Priced, True), (Priced, False)])
def test_raised_minimum_blocks_a_run_on_the_default_version(start, born, passed):
    run = past_the_call(start(born)) if passed else start(born)
    block = block_of(run.deploy(From1).finish)
    assert block.error == "VersionNotSupportedError"
    assert "version -1 of the change 'pricing', and this code supports 1 to 2" in block.message
    assert line_at(block) == 'return get_version("pricing", 1, 2)'
    assert run.deploy(UpTo2).finish().result == -1


def test_unsupported_version_cannot_be_swallowed(start):
    class Swallows(From1):
        def ask(self):
            try:
                return super().ask()
            except BaseException:
                return 0

    assert block_of(start(Priced).deploy(Swallows).finish).error == "VersionNotSupportedError"


def test_worker_of_another_build_keeps_the_run_readable_by_its_own(start):
    run = past_the_call(start(UpTo2, marker="build-a").deploy(UpTo2, worker="build-b"))
    assert (run.query("seen"), run.markers) == (-1, {})
    assert run.deploy(UpTo2, worker="build-a").finish().result == -1


@pytest.mark.parametrize(("marker", "worker"), [("a", "a"), ("a", None), (None, "b")])
def test_markers_that_are_equal_or_unset_leave_it_to_the_fingerprint(start, marker, worker):
    assert start(UpTo2, marker=marker).deploy(UpTo2, worker=worker).finish().result == 2


def test_same_code_under_a_newer_marker_does_not_block(start):
    assert start(From1, marker="build-a").deploy(From1, worker="build-b").finish().result == 2


def test_run_with_no_fingerprint_falls_back(start):
    run = start(UpTo2, fingerprint=None).finish()
    assert (run.result, run.markers) == (-1, {})


def test_range_can_be_narrowed_to_one_version_and_then_removed(start):
    assert past_the_call(start(UpTo2)).deploy(Only2).finish().result == 2
    assert past_the_call(start(Only2)).deploy(Priced).finish().result == "no call"


def test_loop_gets_one_answer_and_one_marker(start):
    class Loops(Workflow):
        async def handle(self):
            answers = []
            for round in range(3):
                answers.append(patched("p"))
                await work(round)
            return answers

    class Before(Workflow):
        async def handle(self):
            for round in range(3):
                await work(round)

    run = start(Loops).finish()
    assert (run.result, len(run.of(ev.VersionMarkerRecorded))) == ([True] * 3, 1)
    assert start(Before).deploy(Loops).finish().result == [False] * 3


def test_300_ids_in_one_turn_are_independent(start, tmp_path):
    def release(ids):
        calls = "".join(f"\n            patched('p{n}')," for n in ids)
        return load_module(
            tmp_path,
            "from driftway.workflow import Workflow, patched\n"
            "from tests.replay.support import work\n"
            "class W(Workflow):\n"
            "    async def handle(self):\n"
            "        await work('first')\n"
            f"        return [{calls}]\n",
        ).W

    run = start(release(range(0, 300, 2))).deploy(release(range(300))).finish()
    assert run.result == [n % 2 == 0 for n in range(300)]
    assert run.markers == {f"p{n}": 1 for n in range(0, 300, 2)}


def test_one_release_can_remove_a_patch_and_deprecate_the_next(start):
    class First(Workflow):
        async def handle(self):
            deprecate_patch("p1")
            if patched("p2"):
                await work("two")
            return "first"

    class Second(Workflow):
        async def handle(self):
            deprecate_patch("p2")
            await work("two")
            return "second"

    assert start(First).deploy(Second).finish().result == "second"


def test_version_call_in_one_of_two_branches_keeps_their_order(start):
    class Before(Workflow):
        async def chain(self, name):
            for index in range(3):
                await self.step(name, index)

        async def step(self, name, index):
            await work(f"{name}{index}")
            self.order.append(f"{name}{index}")

        async def handle(self):
            self.order = []
            await asyncio.gather(self.chain("a"), self.chain("b"))
            return self.order

    class After(Before):
        async def step(self, name, index):
            if name == "a" and patched("extra"):
                await work("extra")
            await super().step(name, index)

    def history(last):
        run = start(Before)
        run.turn(run.result_of("work", "a0"), run.result_of("work", "b0"))
        run.deploy(last).turn(run.result_of("work", "a1"), run.result_of("work", "b1"))
        return run.finish().without_origins().rows

    assert history(After) == history(Before)
