import json
import os
import subprocess
import sys

import pytest

from driftway.model.errors import UsageError
from driftway.release import check_lock, lock
from tests.release.support import DEPRECATED, PATCH, UNGUARDED

SHOP = """\
from driftway.workflow import *

@activity
async def validate() -> None: ...

class Order(Workflow):
    async def handle(self) -> None:
        {first}
        await sleep(60)
"""
PAYMENTS = """\
import enum
from dataclasses import dataclass
from driftway.workflow import *

class Kind(enum.Enum):
    CHARGE = 1
    REFUND = 2

@dataclass
class Receipt:
    kind: Kind
    discount: int = 0

@activity
async def review() -> None:
    raise SystemExit("an activity ran")

@activity
async def move(payer: str, payee: str) -> Receipt:
    raise SystemExit("an activity ran")

@activity
async def audit(year: int, month: int) -> None: ...

def draw() -> int:
    raise SystemExit("a side effect ran")

class Pay(Workflow):
    @signal
    def remind(self) -> None: ...

    async def handle(self, payer: str, payee: str, cents: int) -> int:
        side_effect(draw)
        await sleep(60)
        if cents > 5000:
            await review()
        await sleep(120)
        return (await move(payer, payee)).discount
"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "driftway.lock"


@pytest.fixture
def build(load):
    return lambda first="pass": load(SHOP.format(first=first))


def kinds(report):
    return {finding.kind for finding in report.findings}


def edited(old, new):
    assert old in PAYMENTS
    return PAYMENTS.replace(old, new)


def test_the_code_that_was_locked_passes_and_locks_to_the_same_file(load):
    app = load(PAYMENTS)
    locked = lock(app)
    assert (locked.ok, locked.changed, locked.unreached) == (True, True, [])
    assert list(locked.builds) == ["Pay@1", "audit@1"]
    report = check_lock(app, strict=True)
    assert (report.ok, report.findings) == (True, [])
    assert not lock(app).changed


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("await review()", "pass"),
        ("cents > 5000", "cents >= 5000"),
        ("await sleep(60)", "await sleep(60)\n        if cents > 900: await review()"),
        ("def remind", "def nudge"),
        ("class Pay(", "class Payment("),
        ("    REFUND = 2\n", ""),
        ("CHARGE = 1\n    REFUND = 2", "CHARGE = 2\n    REFUND = 1"),
        ("discount", "rebate"),
        ("self, payer: str, payee: str", "self, payee: str, payer: str"),
        ("year: int, month: int", "month: int, year: int"),
        ("def audit", "def inspect"),
        (".discount\n", ".discount + self.fee\n"),
    ],
)
def test_a_breaking_edit_fails_the_check_and_is_not_locked(load, file, old, new):
    lock(load(PAYMENTS))
    before, app = file.read_bytes(), load(edited(old, new))
    assert not check_lock(app).ok
    assert not lock(app).ok
    assert file.read_bytes() == before


def test_leaving_a_queue_fails_the_check(load):
    lock(load(edited("class Pay(Workflow", "class Pay(Workflow, queue='payments'")))
    assert "dropped queue" in kinds(check_lock(load(PAYMENTS)))


def test_an_unrelated_edit_leaves_the_file_as_it_is(load):
    lock(load(PAYMENTS))
    source = "# A comment.\n\n" + edited(
        "        await sleep(120)", "        _ = 1; await sleep(120)"
    )
    assert not lock(load(source.replace("an activity ran", "it ran"))).changed


def test_old_branches_stay_locked_until_their_builds_are_dropped(build):
    lock(build())
    assert kinds(check_lock(build(first=UNGUARDED))) == {"divergence"}
    assert list(lock(build(first=PATCH)).builds) == ["Order@1", "Order@2", "validate@1"]
    assert not lock(build(first=DEPRECATED)).ok
    assert lock(build(first=DEPRECATED), drop=" Order@1").ok
    assert not lock(build(first=UNGUARDED)).ok
    assert lock(build(first=UNGUARDED), drop="Order@2").ok


def test_a_first_lock_has_runs_on_the_old_branch(build):
    assert list(lock(build(first=PATCH)).builds) == ["Order@1", "Order@2"]
    assert check_lock(build(first=PATCH), strict=True).ok
    assert not check_lock(build(first=DEPRECATED)).ok
    lock(build(first=PATCH), drop="Order@1")
    assert list(lock(build(first=PATCH)).builds) == ["Order@2"]


def test_a_new_handler_updates_the_build_and_a_changed_type_keeps_it(load):
    lock(load(PAYMENTS))
    source = edited("    @signal\n", "    @signal\n    def hurry(self) -> None: ...\n    @signal\n")
    assert list(lock(load(source)).builds) == ["Pay@1", "audit@1"]
    source = source.replace("int = 0\n", "int = 0\n    note: str = ''\n")
    assert list(lock(load(source)).builds) == ["Pay@1", "Pay@2", "audit@1"]


def test_a_stale_file_is_a_warning(build):
    lock(build())
    app = build(first=PATCH)
    report = check_lock(app)
    assert (report.ok, kinds(report)) == (True, {"stale lock file"})
    assert not check_lock(app, strict=True).ok


def test_a_wait_that_no_history_reaches_is_named(load, file):
    locked = lock(load(edited("cents > 5000", "payer[::-1] == payee * 2 != ''")))
    assert [(wait.workflow, wait.source) for wait in locked.unreached] == [
        ("Pay", "await review()")
    ]
    assert json.loads(file.read_text())["builds"][0]["unreached"] == ["await review()"]


def test_an_error_on_made_up_values_is_listed_and_does_not_fail_the_same_code(load):
    app = load(edited(".discount\n", ".discount // cents\n"))
    (block,) = lock(app).blocks
    assert block.startswith("Pay: ZeroDivisionError")
    assert check_lock(app, strict=True).findings == []


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(text), indent=8),
    ],
)
def test_line_ends_a_bom_and_layout_make_no_difference(load, file, resave):
    app = load(PAYMENTS)
    lock(app)
    file.write_bytes(resave(file.read_text()).encode())
    assert check_lock(app, strict=True).findings == []
    assert not lock(app).changed


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: f"<<<<<<< HEAD\r\n{text}=======\n>>>>>>> main\n", "merge conflict"),
        (lambda text: text[:200], "not a lock file"),
        (lambda text: "", "not a lock file"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade Driftway"),
        (lambda text: text.replace('"after": "', '"after": "x', 1), "lacks the history"),
    ],
)
def test_a_damaged_file_is_refused_and_not_overwritten(build, file, damage, message):
    app = build()
    lock(app)
    file.write_bytes(damaged := damage(file.read_text()).encode())
    for action in check_lock, lock:
        with pytest.raises(UsageError, match=message):
            action(app)
    assert file.read_bytes() == damaged


def test_a_missing_file_folder_or_build_is_named(build):
    with pytest.raises(UsageError, match=r"driftway\.lock does not exist"):
        check_lock(build())
    with pytest.raises(UsageError, match="cannot be written"):
        lock(build(), path="nowhere/driftway.lock")
    lock(build())
    with pytest.raises(UsageError, match=r"no build 'Order@7'.*It has: Order@1"):
        lock(build(), drop="Order@7")


def test_dw_needs_no_settings_and_gives_the_same_bytes_under_any_hash_seed(tmp_path):
    source = SHOP.format(first="await sleep(int(''.join({'1', '2', '3', '4', '5', '6'})))")
    files = []
    for seed in "23":
        (folder := tmp_path / seed).mkdir()
        (folder / "pay.py").write_text(source)
        settings = {"PYTHONHASHSEED": seed, "DW_DATABASE_URL": "not a URL"}
        command = [sys.executable, "-m", "driftway.cli", "lock", "pay", "--json"]
        output = subprocess.check_output(command, cwd=folder, env=os.environ | settings)
        assert json.loads(output)["changed"]
        files.append((folder / "driftway.lock").read_bytes())
    assert files[0] == files[1]


SETTINGS = """\
import os, uuid
from driftway.workflow import *

KEY, PIN, TENANT = (os.environ[name] for name in ("SHOP_KEY", "SHOP_PIN", "SHOP_TENANT"))

@activity
async def call(
    header: str,
    key: str = KEY,
    keys: frozenset[str] = frozenset({KEY}),
    weights: dict[str, int] = {KEY: 1},
    pin: int = int(PIN),
    tenant: uuid.UUID = uuid.UUID(TENANT),
) -> None: ...

class Hook(Workflow):
    @signal
    def notify(self, token: str) -> None:
        self.trusted = token == KEY

    async def handle(self) -> None:
        await call(f"Bearer {KEY}")
        await sleep(60)
"""


def test_environment_variables_are_neither_locked_nor_compared(load, file, monkeypatch):
    def app(n, source=SETTINGS):
        values = f'hunter"{n}', f"73920{n}", f"deadbeef-0000-4000-8000-00000000000{n}"
        for name, value in zip(("KEY", "PIN", "TENANT"), values, strict=True):
            monkeypatch.setenv(f"SHOP_{name}", value)
        return load(source)

    lock(app(1))
    text = file.read_text()
    assert [secret for secret in ("hunter", "739201", "deadbeef") if secret in text] == []
    assert "Bearer <env:SHOP_KEY>" in text
    assert check_lock(app(2), strict=True).findings == []
    assert "changed arguments" in kinds(check_lock(app(2, SETTINGS.replace("Bearer", "Basic"))))
