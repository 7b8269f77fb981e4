"""The console behind nginx, which ends TLS, authenticates users and names them in a header."""

import signal
import socket

import pytest
from playwright.async_api import expect

from driftway.release import Rollouts
from tests.console.chromium import press
from tests.console.support import TOKEN, serving
from tests.e2e.deployments.setups import fetched, free_port, new_site
from tests.space import until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

CONFIG = """
daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
http {{
  access_log off;
  {temporary_paths}
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate {certificate}; ssl_certificate_key {key};
    auth_basic ops; auth_basic_user_file {users};
    location / {{
      proxy_pass {console};
      proxy_set_header Host $http_host;
      proxy_set_header X-Forwarded-User $remote_user;
    }}
  }}
}}
"""


async def start_nginx(site, console):
    port, (certificate, key) = free_port(), site.certificate("proxy")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    config = CONFIG.format(
        folder=site.folder,
        temporary_paths=" ".join(f"{kind}_temp_path {site.folder}/{kind};" for kind in kinds),
        port=port,
        certificate=certificate,
        key=key,
        users=site.write("users", "on-call:{PLAIN}secret\n"),
        console=console,
    )
    program = fetched("nginx").with_name("sbin") / "nginx"
    child = site.keeper.spawn(
        [program, "-e", "stderr", "-c", site.write("nginx.conf", config)],
        log=site.keeper.scratch / "nginx.log",
        account=site.account,
        stop_signal=signal.SIGKILL,
    )

    def listens():
        assert child.status() is None, child.failure_reason()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    await until(listens)
    return f"https://127.0.0.1:{port}"


async def test_an_operator_works_through_a_tls_proxy_under_its_name(browser, served_space, client):
    run = await client.start("Approval", "x", id="a/b c")
    await run.query("noted")
    with (
        serving(served_space, token=TOKEN, user_header="X-Forwarded-User") as web,
        new_site() as site,
    ):
        context = await browser.new_context(
            base_url=await start_nginx(site, str(web.base_url).rstrip("/")),
            ignore_https_errors=True,
            http_credentials={"username": "on-call", "password": "secret"},
            extra_http_headers={"X-Forwarded-User": "someone else"},
        )
        page = await context.new_page()
        await page.goto("/runs/a%2Fb%20c")
        await expect(page.get_by_label("Your name")).to_have_count(0)
        await page.get_by_label("Token").fill(TOKEN)
        await press(page, "Sign in", "button")
        assert [cookie["secure"] for cookie in await context.cookies()] == [True]
        await expect(page.locator("#visitor")).to_have_text("on-call")
        await run.signal("decide", 1)
        await expect(page.locator(".heading .badge")).to_have_text("Completed", timeout=20_000)

        await page.goto("/actions/promote?marker=build-a")
        await press(page, "Promote", "button")
        await press(page, "Sign out", "button")
        assert page.url.startswith("https://") and await context.cookies() == []
        await context.close()

        bearer = {"authorization": f"Bearer {TOKEN}"}
        past_the_proxy = web.post("/actions/promote", data={"marker": "build-a"}, headers=bearer)
        assert past_the_proxy.status_code == 403
        assert web.get("/", headers={"x-forwarded-user": "on-call"}).status_code == 401
    assert [change.operator for change in await Rollouts(client).log()] == ["on-call (console)"]
