import socket
import subprocess
import time

import httpx
import pytest

from driftway.client import UsageError
from driftway.console import Access, Console
from driftway.model.config.settings import load_settings
from tests.console.support import TOKEN, Page, serving
from tests.space import DW

PAGES = [
    "/",
    "/runs",
    "/runs/x",
    "/versions",
    "/rollouts",
    "/workers",
    "/event",
    "/blob",
    "/actions/promote",
]
PROMOTE = {"url": "/actions/promote", "data": {"marker": "build-x", "force": "on"}}


@pytest.fixture
async def unchanged(space):
    """A namespace whose rollout policies must still be empty after the test."""
    await space.migrate()
    yield space
    assert await space.sql("SELECT * FROM driftway.rollouts") == []


async def test_nothing_is_shown_or_done_without_the_token(unchanged):
    with serving(unchanged, token=TOKEN) as web:
        assert {web.get(page).status_code for page in PAGES} == {401}
        assert unchanged.namespace not in web.get("/").text
        assert web.post(**PROMOTE).status_code == 401
        assert web.get("/", headers={"authorization": f"Bearer {TOKEN}x"}).status_code == 401
        assert web.get("/", params={"token": TOKEN[:-1]}).status_code == 401
        wrong = web.post("/sign-in", data={"token": "wrong-ü"})
        assert (wrong.status_code, "wrong-ü" in wrong.text, len(web.cookies)) == (401, False, 0)
        assert web.get("/", headers={"authorization": f"bearer {TOKEN}"}).status_code == 200


async def test_a_session_hides_the_token_and_leads_only_to_this_site(unchanged):
    with serving(unchanged, token=f" {TOKEN}\r\n") as web:
        for then in ("//elsewhere.test", "/\\elsewhere.test", "https://elsewhere.test"):
            answer = web.post("/sign-in", data={"token": f"{TOKEN} ", "then": then})
            assert answer.headers["location"] == "/"
        cookie = answer.headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=lax" in cookie and TOKEN not in cookie
        assert TOKEN not in Page(web.get("/")).text


def test_a_session_ends_with_time_or_with_the_token(monkeypatch):
    access = Access(token=TOKEN)
    session = access.new_session()
    assert access.session(session)
    assert not access.session(f"9{session}")
    assert not Access(token=TOKEN[::-1]).session(session)
    later = time.time() + 13 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert not access.session(session)


async def test_actions_are_signed_with_the_name_and_signing_out_ends_the_session(space):
    await space.migrate()
    with serving(space, token=TOKEN) as web:
        too_long = web.post("/sign-in", data={"token": TOKEN, "name": "x" * 201})
        assert "The limit is 200" in Page(too_long, 401).text
        web.post("/sign-in", data={"token": TOKEN, "name": " Дежурный <b>. "})
        web.post(**PROMOTE, headers={"x-forwarded-user": "not trusted"})
        assert "Дежурный <b>. (console)" in Page(web.get("/rollouts")).text
        copy = dict(web.cookies)
        web.post("/sign-out")
        assert not web.cookies
        web.cookies.update(copy)
        assert "your form was not sent" in Page(web.post(**PROMOTE), 401).text


async def test_signing_out_of_a_link_prints_a_new_one(unchanged, capsys):
    console = Console(load_settings(**unchanged.options), port=0)
    with (
        console.in_background() as url,
        httpx.Client(base_url=url, headers={"origin": url}, trust_env=False) as web,
    ):
        first = console.link
        web.post("/sign-out")  # Someone who is not signed in cannot replace the link.
        web.get(first)
        assert web.get("/runs").status_code == 200
        web.post("/sign-out")
        web.get(first)
        assert web.get("/runs").status_code == 401
        web.get(capsys.readouterr().out.split()[-1])
        assert web.get("/runs").status_code == 200


async def test_a_foreign_host_or_origin_is_refused(unchanged):
    with serving(unchanged) as web:
        del web.headers["origin"]
        for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test", "a@localhost"):
            assert web.get("/", headers={"host": host}).status_code == 403
        for host in ("LOCALHOST:9", "[::1]:9", "127.0.0.1"):
            assert web.get("/runs", headers={"host": host}).status_code == 200
        for origin in ("https://other.test", "null", "http://127.0.0.1:1", ""):
            assert web.post(**PROMOTE, headers={"origin": origin}).status_code == 403
        assert web.post(**PROMOTE).status_code == 403
        assert web.get("/", headers={"origin": "https://other.test"}).status_code == 403
        assert web.get(PROMOTE["url"], params=PROMOTE["data"]).status_code == 200


async def test_an_allowed_name_is_answered(unchanged):
    with serving(unchanged, token=TOKEN, hosts=[" Ops.Example.Test "]) as web:
        web.headers.update({"host": "ops.example.test", "origin": "https://ops.example.test"})
        assert "Secure" in web.post("/sign-in", data={"token": TOKEN}).headers["set-cookie"]


async def test_read_only_offers_no_action_and_refuses_them(unchanged):
    async with unchanged.client(compatibility="build-x") as client:
        await client.start("Approval", id="x")
    with serving(unchanged, read_only=True) as web:
        assert web.post(**PROMOTE).status_code == 403
        assert web.post("/actions/terminate?id=x").status_code == 403
        for address in ("/runs/x", "/rollouts"):
            links = [a["href"] for a in Page(web.get(address)).all("a")]
            assert not [link for link in links if link.startswith("/actions")]


async def test_every_response_has_the_policy_and_a_namespace_with_no_tables_says_so(space):
    with serving(space) as web:
        assert "dw db:migrate" in Page(web.get("/"), 503).text
        await space.migrate()
        assert "No runs yet" in Page(web.get("/")).text
        refused = web.get("/", headers={"host": "other.test"})
        for answer in (refused, *map(web.get, [*PAGES, "/missing", "/static/console.js"])):
            policy = answer.headers["content-security-policy"]
            assert "default-src 'none'" in policy and "unsafe" not in policy
            assert answer.status_code < 500


@pytest.mark.parametrize(
    ("access", "host"),
    [
        ({}, "0.0.0.0"),
        ({}, "::"),
        ({"hosts": ["ops.test"]}, "127.0.0.1"),
        ({"token": "short"}, "::1"),
    ],
)
def test_it_is_not_opened_to_others_without_a_good_token(space, access, host):
    with pytest.raises(UsageError, match="DW_CONSOLE_TOKEN"):
        Console(load_settings(**space.options), Access(**access), host=host, port=0)


def test_a_taken_port_is_an_error_unless_any_will_do(space):
    settings = load_settings(**space.options)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UsageError, match="in use"):
            Console(settings, port=port)
        with Console(settings, port=port, or_any_port=True).in_background() as url:
            assert not url.endswith(f":{port}")


async def test_the_command_serves_until_stopped_and_prints_no_secret(unchanged):
    env = unchanged.env() | {"DW_CONSOLE_TOKEN": TOKEN}
    command = [*DW, "console", "--port", "0", "--log-level", "debug"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        try:
            greeting = process.stdout.readline()
            url = greeting.split()[-1]
            with httpx.Client(base_url=url, headers={"origin": url}, trust_env=False) as web:
                assert web.get("/", params={"token": TOKEN}).status_code == 401
                assert web.post("/sign-in", data={"token": TOKEN}).status_code == 303
                assert web.get("/").status_code == 200
        finally:
            process.terminate()
            output = process.communicate()[0]
    assert url.startswith("http://127.0.0.1:")
    assert (process.returncode, TOKEN in greeting + output) == (0, False)


def test_with_no_postgres_the_command_says_so_without_the_password(space, tmp_path):
    env = space.env() | {"DW_DATABASE_URL": f"postgresql://me:hunter22@/db?host={tmp_path}"}
    done = subprocess.run([*DW, "console", "--port", "0"], env=env, capture_output=True, text=True)
    assert done.returncode == 3 and "cannot be reached" in done.stderr
    assert "hunter22" not in done.stdout + done.stderr


@pytest.mark.long
def test_dw_dev_serves_the_console_only_to_the_first_who_opens_its_link(tmp_path):
    with subprocess.Popen([*DW, "dev"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stdout if "The console is at" in line).split()[-1]
            home = url.partition("/sign-in")[0]
            owner, other = (httpx.Client(follow_redirects=True, trust_env=False) for _ in range(2))
            with owner, other:
                assert [other.get(guess).status_code for guess in (home, url[:-1])] == [401, 401]
                assert "No runs yet" in Page(owner.get(url)).text
                assert "It works once" in Page(other.get(url), 401).text
                assert [web.get(home).status_code for web in (owner, other)] == [200, 401]
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0
