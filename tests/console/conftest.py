import asyncio
import shutil
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from tests.console.chromium import launch_options
from tests.console.support import serving
from tests.space import Space

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def served_space(shared_servers, tmp_path_factory):
    """A namespace in which a worker process of build-a serves `flows.py`."""
    with Space(shared_servers, tmp_path_factory.mktemp("console")) as space:
        shutil.copy(Path(__file__).with_name("flows.py"), space.folder)
        asyncio.run(space.spawn("flows", marker="build-a"))
        yield space


@pytest.fixture(scope="module")
def web(served_space):
    with serving(served_space) as web:
        yield web


@pytest.fixture
async def client(served_space):
    async with served_space.client() as client:
        yield client


@pytest.fixture(scope="module")
async def browser(served_space):
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(args=QUIET, **launch_options())


@pytest.fixture
async def page(browser, web):
    """A script's error, a dialog or a breach of the content security policy fails the test."""
    page = await browser.new_page(base_url=str(web.base_url))
    expect.set_options(timeout=20_000)
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: trouble.append(dialog))
    page.on("console", lambda line: "Security Policy" in line.text and trouble.append(line.text))
    yield page
    await page.close()
    assert trouble == []
