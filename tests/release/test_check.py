import json

import pytest

from driftway.client import RunBlockedError, UsageError
from driftway.model.errors import DefinitionError, NondeterminismError
from driftway.release import check, check_histories, patches
from driftway.testing import replay
from tests.release.support import DEPRECATED, PATCH, UNGUARDED, YES, finish, reaches, waiting
from tests.space import signal_unchecked
from tests.worker import flows


@pytest.fixture
async def orders(space, client, build):
    """Three runs that wait under the usual code, with no worker left."""
    async with space.worker(build()):
        return await waiting(client, "a", "b", "c")


def summary(report):
    return report.ok, [(found.kind, found.count) for found in report.findings]


async def test_the_same_code_and_a_guarded_change_pass(client, build, orders):
    for module in (build(), build(first=PATCH), build(later=PATCH)):
        report = await check(client, module)
        assert (summary(report), report.replayed) == ((True, []), 3)


async def test_an_unguarded_edit_is_one_finding_with_both_sides_and_the_cure(client, build, orders):
    module = build(first=UNGUARDED)
    report = await check(client, module)
    assert (summary(report), report.failed) == ((False, [("divergence", 3)]), 3)
    [found] = report.findings
    assert (found.history, found.code, found.examples) == ("charge", "validate", ["a", "b", "c"])
    assert found.location.endswith(f"{module.__name__}.py:34") and "patched()" in found.cure


@pytest.mark.parametrize("read", [True, False])
async def test_a_signal_that_gains_a_required_field_names_the_run_and_the_field(
    space, client, build, orders, read
):
    later = "await asyncio.sleep(60)"
    await orders[1].signal("decide", YES)
    if read:
        async with space.worker(build(later=later)):
            await reaches(orders[1], "SignalReceived")
    assert (await check(client, build(later=later, field="by: str = ''"))).ok
    report = await check(client, build(later=later, field="by: str"))
    assert summary(report) == (False, [("breaks senders", 3), ("does not decode", 1)])
    assert report.findings[1].examples == ["b"] and "`by`" in report.findings[1].cause


async def test_results_arguments_and_handlers_that_no_longer_fit_fail(client, build, orders):
    assert summary(await check(client, build(receipt="str"))) == (False, [("does not decode", 3)])
    await client.start("Order", "not a bool", id="unbegun")
    await signal_unchecked(client, orders[0].id, "gone")
    report = await check(client, build())
    assert sorted(found.examples for found in report.findings) == [["a"], ["unbegun"]]


async def test_changed_arguments_and_timers_are_shown_and_fail_a_strict_check(
    client, build, orders
):
    module = build(cents=999, wait=60)
    report = await check(client, module)
    assert report.ok and not (await check(client, module, strict=True)).ok
    assert [(f.history, f.code, f.count, f.location[-3:]) for f in report.findings] == [
        ("charge(100)", "charge(999)", 3, ":35"),
        ("3600 s", "60 s", 3, ":36"),
    ]


async def test_a_missing_workflow_or_activity_fails(space, client, build, load):
    async with space.worker(build(queue="'bank'")):
        await reaches(await client.start("Order"), "ActivityScheduled")
    report = await check(client, flows.Nap)
    assert (summary(report), report.replayed) == ((False, [("missing workflow", 1)]), 0)
    report = await check(client, flows.note, queues="bank")
    assert summary(report) == (False, [("missing activity", 1)])
    stricter = load("""
        from driftway.workflow import activity
        @activity
        def charge(cents: int, currency: str) -> int: ...
    """)
    assert summary(await check(client, stricter, queues="bank"))[1] == [("does not decode", 1)]
    assert (await check(client, build().charge, queues="bank")).ok


async def test_a_run_that_will_block_later_fails_now(client, build, orders):
    report = await check(client, build(later='get_version("v", 1, 2)'))
    assert summary(report) == (False, [("will block later", 3)])
    assert (await check(client, build(later='get_version("v", 1, 2, in_flight=True)'))).ok


async def test_a_patch_deprecated_too_early_fails_even_before_history_diverges(
    client, build, orders
):
    report = await check(client, build(first='deprecate_patch("v")'))
    assert summary(report) == (False, [("deprecated too early", 3)])
    report = await check(client, build(first=DEPRECATED))
    assert not report.ok and "deprecated too early" in report.findings[0].cure
    report = await check(client, build(later=DEPRECATED))
    assert summary(report) == (True, [("new branch by deprecation", 3)])


async def test_an_id_may_not_change_its_kind_or_come_back(space, client, build):
    async def misuses(**parts):
        report = await check(client, build(**parts), allow_empty=True)
        assert report.ok == (not report.findings)
        return [found.cause for found in report.findings]

    async with space.worker(build(first=PATCH)):
        assert "began with patched" in (await misuses(first='get_version("v", -1, 1)'))[0]
    for first in (DEPRECATED, UNGUARDED):
        async with space.worker(build(first=first)):
            await waiting(client, first)
    assert "has come back" in str(await misuses(first=UNGUARDED, later=PATCH))
    assert await misuses(first=DEPRECATED) == [], "a rollback brings no id back"


async def test_old_code_lists_the_runs_that_cannot_return(space, client, build, orders):
    async with space.worker(build(first=PATCH)):
        await waiting(client, "new-1", "new-2")
        await orders[0].signal("note", 1)
        assert await orders[0].query("seen") == [1]
    report = await check(client, build())
    assert (report.replayed, [f.examples for f in report.findings]) == (5, [["new-1", "new-2"]])


async def test_it_covers_what_the_build_would_serve_and_says_what_it_left_out(space, client, build):
    module = build(later=PATCH)
    async with space.worker(module, compatibility="a"):
        first, *_ = await waiting(client, *"123")
        await finish(first)
    async with space.client(compatibility="b") as as_b:
        report = await check(as_b, module)
        assert (report.ok, report.replayed, report.skipped) == (False, 0, {"a": 2})
        assert (await check(as_b, module, allow_empty=True)).ok
        assert summary(await check(as_b, module, markers="a")) == (True, [])
        assert (await check(as_b, module, markers="*", closed=True)).replayed == 3
        assert (await check(as_b, module, markers="*", sample=1)).replayed == 1
        assert (await check(as_b, module, markers="*", types="Other")).replayed == 0


async def test_check_and_patches_write_nothing_and_run_nothing(space, client, build, orders):
    await orders[0].signal("decide", YES)
    module = build(later=f"side_effect(lambda: 1 / 0)\n        {PATCH}")
    url = f"{space.servers.database_url}{'&' if '?' in space.servers.database_url else '?'}"
    options = space.options | {"database_url": f"{url}default_transaction_read_only=on"}
    async with type(client)(**options) as reader:
        assert (await check(reader, module)).ok
        assert (await patches(reader, module))[0].not_reached == {-1: 3}


async def test_exported_histories_are_checked_with_no_database(space, build, orders, tmp_path):
    folder = tmp_path / "histories"
    folder.mkdir()
    with pytest.raises(UsageError, match="nothing was replayed"):
        check_histories(folder, build())
    (folder / "a.json").write_text(space.dw("workflow:export", "a").stdout)
    pretty = json.dumps(json.loads((await orders[1].export()).to_json()), indent=2)
    (folder / "B.JSON").write_text(pretty, "utf-8-sig", newline="\r\n")

    assert replay(folder, build(first=PATCH)) == 2
    assert summary(check_histories(folder, build(), strict=True)) == (True, [])
    with pytest.raises(NondeterminismError, match="history has charge"):
        replay(folder / "a.json", build(first=UNGUARDED))
    with pytest.raises(DefinitionError, match="no workflow named Order"):
        replay(folder, flows.Nap)
    (folder / "c.json").write_text("[]")
    with pytest.raises(UsageError, match=r"c\.json is not an exported history"):
        replay(folder, build())


@pytest.mark.long
async def test_the_command_exits_with_1_when_the_check_fails(space, build, orders):
    passed = space.dw("check", build(first=PATCH).__name__)
    assert (passed.returncode, passed.stderr) == (0, "") and "replayed 3 runs" in passed.stdout
    failed = space.dw("check", build(first=UNGUARDED).__name__, "--json")
    assert failed.returncode == 1 and json.loads(failed.stdout)["findings"][0]["count"] == 3
    empty = space.dw("check", build().__name__, "--type", "Other")
    assert empty.returncode == 1 and "nothing was replayed" in empty.stdout


async def test_a_build_that_drops_a_queue_with_open_runs_fails(space, client, load):
    def app(name="Digest", queue="reports"):
        return load(f"""
            from driftway.workflow import *

            class Order(Workflow):
                async def handle(self):
                    await sleep(3600)

            class {name}(Order, queue="{queue}"): ...
        """)

    async with space.worker(app()):
        for name in ("Order", "Digest"):
            await reaches(await client.start(name), "TimerStarted")
        moved, gone = app(queue="digests"), app("Other", "default")
        assert summary(await check(client, app())) == (True, [])
        assert summary(await check(client, moved)) == (False, [("dropped queue", 1)])
        assert summary(await check(client, gone)) == (False, [("missing workflow", 1)])
        assert (await check(client, moved, queues=["default", "digests", "reports"])).ok
        assert (await check(client, gone, queues="default")).ok


async def test_an_activity_on_a_queue_that_it_would_not_serve_is_shown(space, client, build):
    module = build(queue='"far"')
    async with space.worker(module):
        await reaches(await client.start("Order"), "ActivityScheduled")
    report = await check(client, module, strict=True)
    assert summary(report) == (True, [("activity on another queue", 1)])


async def test_a_run_that_is_blocked_now_is_shown(space, client, build, orders):
    module = build(later="1 / 0")
    async with space.worker(module):
        with pytest.raises(RunBlockedError):
            await finish(orders[0])
    blocked = ("already blocked", 1)
    assert summary(await check(client, module)) == (False, [("blocks ahead", 1), blocked])
    assert summary(await check(client, build())) == (True, [blocked])


async def test_a_misspelt_type_is_refused(client, build, orders):
    with pytest.raises(UsageError, match="named 'Ordre'"):
        await check(client, build(), types=["Order", "Ordre"])


async def test_another_service_on_the_queue_is_not_this_builds_concern(space, client, build, load):
    source = """
        from driftway.workflow import *

        @activity(retry=Retry(max_attempts=None, initial_delay=3600, max_delay=3600))
        async def post() -> None:
            raise OSError

        class Invoice(Workflow):
            async def handle(self):
                await post()
    """
    shop, billing, renamed = build(), load(source), load(source.replace("Invoice", "Bill"))
    async with space.worker(shop), space.worker(billing):
        await waiting(client, "order")
        await reaches(await client.start("Invoice"), "ActivityScheduled")
        for service in (shop, billing):
            report = await check(client, service)
            assert (summary(report), report.replayed) == ((True, []), 1)
        report = await check(client, renamed)
        assert ("missing workflow", "Invoice") in [(f.kind, f.workflow) for f in report.findings]
