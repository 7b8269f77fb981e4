"""The example agent, in a browser, while its worker is killed and its code is replaced."""

import asyncio
import shutil
import socket
import sys
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from tests.console.chromium import launch_options
from tests.space import until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]  # It may have to fetch Chromium.

EXAMPLES = Path(__file__).parents[2] / "examples"

# Serves the example unchanged, but logs its model's calls. While the file `stall` exists, the
# second call stops after its first word.
WATCHED = """
import asyncio
from pathlib import Path

from support_agent import Support, agent, script


async def watched(messages, info):
    call = len(messages) // 2 + 1
    print("Model call", call, "began", flush=True)
    async for piece in script(messages, info):
        yield piece
        if call == 2 and Path("stall").exists():
            await asyncio.Event().wait()
    print("Model call", call, "ended with", repr(info.instructions), flush=True)


agent.model.stream_function = watched
"""


def model_calls(worker):
    prefix = "Model call "
    return [line.removeprefix(prefix) for line in worker.log.splitlines() if prefix in line]


def edit(file, *changes):
    source = file.read_text()
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    file.write_text(source)


@pytest.fixture
async def page(space):
    await space.migrate()
    for name in ("support_agent.py", "support_agent.html"):
        shutil.copy(EXAMPLES / name, space.folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "uvicorn", "support_agent:app", "--port", str(port)]
    site = space.launch(command, space.folder, space.env())
    await until(lambda: "Uvicorn running" in site.log)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(args=["--disable-gpu"], **launch_options())
        expect.set_options(timeout=30_000)
        yield await browser.new_page(base_url=f"http://127.0.0.1:{port}")


async def test_the_agent_outlives_a_kill_and_a_deploy_and_repeats_no_finished_call(space, page):
    app, replies = space.write("watched", WATCHED), page.locator(".reply")
    (space.folder / "stall").touch()
    killed = await space.spawn(app, ttl=2)
    await page.goto("/")
    await page.get_by_role("button", name="Ask").click()
    # The page has the first word of an answer that the model has not finished.
    await expect(replies).to_have_text(["Let me look that up.", "It"])

    killed.kill()
    (space.folder / "stall").unlink()
    old = await space.spawn(app)
    await expect(page.get_by_role("button", name="Approve")).to_be_visible()
    so_far = ["Let me look that up.", "It cost 40. I will ask for a refund."]
    await expect(replies).to_have_text(so_far)

    before = "'Help the customer. Look an order up before you refund it.'"
    edit(
        space.folder / "support_agent.py",
        (before.strip("'"), "Be brief."),
        ("Refund an order in full.", "Give the money back."),
        ('f"refunded {', 'f"sent back {'),
        ("(await agent.run(question)).output", "(await agent.run(question)).output.strip()"),
    )
    checked = await asyncio.to_thread(space.dw, "check", app)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert "replayed 1 run" in checked.stdout
    new = await space.spawn(app)
    await old.stop()

    await page.reload()
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_role("status")).to_have_text("The conversation is completed.")
    await expect(replies).to_have_text([*so_far, "I have sent back 40 for order o-17."])
    assert model_calls(killed) == ["1 began", f"1 ended with {before}", "2 began"]
    assert model_calls(old) == ["2 began", f"2 ended with {before}"]
    assert model_calls(new) == ["3 began", "3 ended with 'Be brief.'"]
    assert [worker.log.count("Refunding o-17") for worker in (killed, old, new)] == [0, 0, 1]
