"""An operator fixes runs in a browser. The worker is in this process."""

import pytest
from playwright.async_api import expect

from driftway.release import Rollouts
from tests.console.chromium import press
from tests.e2e.actions import flows
from tests.e2e.actions.flows import BROKEN, Booking, Shares, Waiting
from tests.e2e.actions.support import blocked, described, failed, retrying
from tests.space import Space

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
async def served_space(shared_servers, tmp_path_factory):
    with Space(shared_servers, tmp_path_factory.mktemp("fixing")) as space:
        async with space.worker(*flows.EVERYTHING):
            yield space


async def confirm(page, link, button=None, **fields):
    await press(page, link)
    for label, value in fields.items():
        await page.get_by_label(label.replace("_", " ")).first.fill(value)
    await press(page, button or link, "button")


async def test_a_retry_warns_of_undo_steps_first_and_a_reset_form_acts_once(page, client):
    BROKEN.add("charge")
    run = await failed(client, Booking, id="booking")
    BROKEN.clear()
    await page.goto("/runs/booking")
    await press(page, "Retry")
    await expect(page.locator(".preview")).to_contain_text("steps had already run: step 4 (work)")
    await page.get_by_label("Reason").fill("It is back")
    await press(page, "Retry", "button")
    assert await run.result(30) == "charge"
    await expect(page.locator("#actions")).to_contain_text("(console)")
    await expect(page.locator("#actions")).to_contain_text("Reason: It is back")

    await confirm(page, "Reset", Last_turn="1")
    await expect(page.locator("#actions")).to_contain_text("Reset the run to turn 1.")
    await page.go_back()
    await page.get_by_label("Last turn").fill("2")
    await press(page, "Reset", "button")
    await expect(page.get_by_role("alert")).to_contain_text("since this form was opened")
    assert (await run.describe()).generation == 2


async def test_steps_are_retried_completed_and_failed_and_a_run_is_paused(page, client):
    BROKEN.add("x")
    runs = [await client.start(Waiting, "x", id=f"step-{n}") for n in range(3)]
    for run in runs:
        await retrying(run)
    await page.goto("/runs/step-0")
    await confirm(page, "Pause")
    await expect(page.locator(".heading .badge")).to_have_text("Paused")
    await confirm(page, "Retry now", "Retry step", Other_arguments='"y"')
    await confirm(page, "Resume")
    await page.goto("/runs/step-1")
    await confirm(page, "Complete", "Complete step", Result="7")
    await expect(page.get_by_role("alert")).to_contain_text("can read this result")
    await page.get_by_label("Result").fill('"z"')
    await press(page, "Complete step", "button")
    await page.goto("/runs/step-2")
    await confirm(page, "Fail", "Fail step", Error_message="No")
    assert [await run.result(30) for run in runs] == ["y", "z", "ApplicationError: No"]


async def test_a_blocking_signal_is_set_aside_and_a_mistyped_one_is_refused(page, client):
    BROKEN.add("zero")
    run = await client.signal_with_start(Shares, id="s", signal=Shares.divide, signal_args=[0])
    await blocked(run)
    await page.goto("/runs/s")
    await confirm(page, "Set the message aside", "Set aside")
    await confirm(page, "Restore")
    await blocked(run)
    await page.goto("/runs/s")
    await confirm(page, "Set aside")
    await confirm(page, "Discard")
    assert await run.query(Shares.seen) == []

    await page.goto("/actions/signal?id=s&name=finnish")
    await press(page, "Signal", "button")
    await expect(page.get_by_role("alert")).to_contain_text("Did you mean 'finish'?")
    await page.goto("/actions/signal?id=s&name=divide&args=4")
    await press(page, "Signal", "button")
    await page.go_back()
    await press(page, "Signal", "button")
    assert await run.query(Shares.seen) == [25]


async def test_a_tally_says_why_runs_were_skipped_and_is_the_same_after_a_reload(page, client):
    runs = [await client.start(Shares, id=f"many-{n}") for n in range(3)]
    await page.goto("/runs?id_prefix=many-&status=running")
    await confirm(page, "Repair all…", "Repair all")
    await expect(page.locator(".skipped")).to_contain_text(
        "3 runs, such as many-2: It is not blocked"
    )
    await page.goto("/runs?id_prefix=many-")
    await confirm(page, "Cancel all…", "Cancel all")
    for run in runs:
        await described(run, lambda found: found.status == "cancelled")
    await page.reload()
    await expect(page.get_by_role("status")).to_have_text("3 runs got the cancel.")


async def test_a_mistyped_schedule_is_refused_and_a_trigger_form_starts_one_run(page, client):
    await page.goto("/actions/create-schedule?name=daily&type=Wating&every=12h")
    await press(page, "Create schedule", "button")
    await expect(page.get_by_role("alert")).to_contain_text("Did you mean Waiting?")
    await page.get_by_label("Workflow", exact=True).fill("Waiting")
    await press(page, "Create schedule", "button")
    await expect(page.get_by_role("alert")).to_contain_text("the argument name is missing")
    await page.get_by_label("Arguments").fill('"a"')
    await press(page, "Create schedule", "button")

    await page.goto("/schedule?name=daily")
    await confirm(page, "Trigger")
    await page.go_back()
    await press(page, "Trigger", "button")
    await expect(page.get_by_role("alert")).to_contain_text("No other run was started")
    assert (await client.schedules.describe("daily")).runs_started == 1


async def test_a_rollback_form_names_both_builds_and_undoes_one_change(page, client):
    rollouts = Rollouts(client)
    for marker in ("blue", "green", "red"):
        await rollouts.promote(marker, queues="elsewhere", force=True)
    await page.goto("/actions/rollback?queue=elsewhere&force=on")
    preview = "new runs get red. Afterwards, new runs get green."
    await expect(page.locator(".preview")).to_contain_text(preview)
    await press(page, "Roll back", "button")
    await page.go_back()
    await press(page, "Roll back", "button")
    await expect(page.get_by_role("alert")).to_contain_text("no longer the last")
    [(now, _)] = await rollouts.preview_rollback(queues="elsewhere")
    assert now.current == "green"
