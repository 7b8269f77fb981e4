"""The check's look-ahead. Most tests make their histories in memory, and need no server."""

import subprocess

import msgspec
import pytest
from msgspec import Raw

from driftway.definition import define
from driftway.model import events as e
from driftway.model.errors import UsageError
from driftway.release import check, check_histories
from driftway.release.lookahead.explorer import new_run
from driftway.replay import Deployment, Execution
from tests.release.support import PATCH, UNGUARDED, finish, waiting

LOANS = """\
import asyncio
from dataclasses import dataclass
from driftway.workflow import *

@dataclass
class Loan:
    months: int
    product: str
    coupon: str | None = None

@dataclass
class Receipt:
    reference: str
    {field}

@activity
async def screen() -> int: raise SystemExit("an activity ran")

@activity
async def rates() -> dict[str, int]: raise SystemExit("an activity ran")

@activity
async def pay(payer: str, payee: str) -> list[str]: raise SystemExit("an activity ran")

class Lend(Workflow):
    signed, offer = False, None

    @signal
    def propose(self, offer: Loan) -> None:
        self.offer = offer

    @signal
    def sign(self) -> None:
        self.signed = True
        {on_sign}

    @update
    def fee(self) -> int:
        return {fee}

    async def handle(self, loan: Loan) -> Receipt:
        {first}
        try:
            await wait_condition(lambda: self.signed, {wait})
        except TimeoutError:
            {on_timeout}
            raise
        except asyncio.CancelledError:
            {on_cancel}
            raise
        table = await rates()
        {middle}
        try:
            lines = await pay({payer}, "customer")
        except ActivityError as error:
            {on_failure}
            raise
        {last}
        return Receipt({reference})
"""
USUAL = {"field": "", "fee": 5, "wait": 3600, "payer": '"bank"', "reference": '"paid"'}
HOLES = ("on_sign", "first", "on_timeout", "on_cancel", "middle", "on_failure", "last")


def source(**parts):
    return LOANS.format(**dict.fromkeys(HOLES, "pass") | USUAL | parts)


def history(module, id, loan, *inputs):
    """Run the workflow in memory, with one turn for each input."""
    definition = define(module.Lend)
    args = Raw(msgspec.json.encode([loan]))
    started = e.WorkflowStarted(id, id, "Lend", "default", args, None, definition.fingerprint, 2)
    execution = Execution(definition, Deployment())
    turns = [e.Turn(1.0, execution.advance(1.0, [event])) for event in (started, *inputs)]
    status = "completed" if execution.closed else "running"
    execution.discard()
    run = {"workflow_id": id, "run_id": id, "fingerprint": definition.fingerprint}
    return msgspec.structs.replace(new_run(definition), turns=turns, status=status, **run)


@pytest.fixture
def runs(load):
    """Many like runs that wait for a signature, an odd one among them, and one that has closed."""
    old, usual = load(source()), {"months": 12, "product": "car", "coupon": "spring"}
    sign, rates = e.SignalReceived("1", "sign", Raw(b"[]")), Raw(b'{"boat":4}')
    ending = sign, e.ActivityCompleted(2, rates), e.ActivityCompleted(3, Raw(b'["a","b","c"]'))
    return [
        *(history(old, f"usual-{n}", usual) for n in range(3)),
        history(old, "odd", {"months": 6, "product": "car"}),
        history(old, "closed", usual | {"product": "boat"}, *ending),
    ]


def failures(report):
    assert report.ok == all(found.severity != "error" for found in report.findings)
    return [found for found in report.findings if found.severity != "note"]


@pytest.mark.parametrize(
    ("parts", "error", "step"),
    [
        (
            {"first": 'if patched("v"): score = await screen()', "last": "score += 1"},
            "UnboundLocalError",
            "signal sign() -> rates returns",
        ),
        ({"on_timeout": "loan.expire()"}, "AttributeError", "time passes"),
        ({"on_cancel": "[].pop()"}, "IndexError", "a cancel"),
        ({"on_failure": "error.reason"}, "AttributeError", "pay fails"),
        ({"last": "x = None; table.get(loan.product); x.a"}, "AttributeError", "pay returns"),
        ({"fee": "self.rate"}, "AttributeError", "update fee()"),
        ({"middle": "loan.coupon.upper()"}, "AttributeError", "odd waits at"),
        ({"middle": 'loan.months == 6 and table["baot"]'}, "KeyError", 'returns {"boat":4}'),
        ({"first": 'if patched("v"): await screen() + "x"'}, "TypeError", "A new run"),
    ],
)
def test_a_block_ahead_fails_the_check_with_its_path(load, runs, parts, error, step):
    module = load(source(**parts))
    [found] = failures(check_histories(runs[:-1] + taught(runs, module), module))
    assert (found.kind, found.cause.partition(":")[0]) == ("blocks ahead", error)
    assert step in found.path
    assert check_histories(runs[:-1], module, look_ahead=False).ok


def taught(runs, module):
    """Return the closed run, unless replaying it would show the bug with no look-ahead."""
    return runs[-1:] if check_histories(runs[-1:], module, look_ahead=False).ok else []


@pytest.mark.parametrize(
    "parts",
    [
        {"first": 'score = await screen() if patched("v") else 0', "last": "score += 1"},
        {"middle": "table[loan.product]"},
        {"last": "for line in lines: final = line\n        final.upper()"},
        {"on_failure": 'error.cause.details["code"]'},
        {"last": "side_effect(lambda: 1 // 0)"},
        {"last": 'import re; re.match("ORD-(.+)", lines[0]).group(1)'},
        {"last": 'import re; found = re.search("ORD-(.+)", lines[0])\n        found[1]'},
        {"last": '{"ORD-1": "car"}.get(lines[0]).upper()'},
        {"last": 'getattr(self, "on_" + lines[0])()'},
    ],
)
def test_inputs_that_real_runs_would_not_get_raise_no_alarm(load, runs, parts):
    module = load(source(**parts))
    assert not failures(check_histories(runs[:-1] + taught(runs, module), module, strict=True))


def test_a_message_that_comes_too_soon_raises_no_alarm(load, runs):
    assert not failures(check_histories(runs[:-1], load(source(on_sign="self.offer.months"))))


@pytest.mark.parametrize(
    ("answer", "found"),
    [("self.singed", ["broken query"]), ("self.total", []), ("self.offer.months", [])],
)
def test_a_query_fails_the_check_only_if_it_can_never_work(load, runs, answer, found):
    asked = f"5\n\n    @query\n    def state(self) -> int:\n        return {answer}"
    module = load(source(fee=asked, last="self.total = 1"))
    assert [f.kind for f in failures(check_histories(runs[:1], module))] == found


def test_a_few_varied_runs_stand_for_a_place(load, runs):
    covered = check_histories(runs, load(source())).look_ahead
    assert (covered.places, covered.runs, covered.reached, covered.incomplete) == (1, 2, 5, [])


async def test_what_live_workers_did_in_a_closed_run_counts(space, client, build):
    later = "await charge(1)"
    async with space.worker(build(later=later)):
        done, _ = await waiting(client, "done", "open")
        await finish(done)
        [found] = failures(await check(client, build(later=f"{UNGUARDED}; {later}")))
        assert (found.kind, found.examples) == ("old workers could diverge", ["open"])
        assert (await check(client, build(later=f"{PATCH}\n        {later}"), strict=True)).ok
    assert (await check(client, build(later=f"{UNGUARDED}; {later}"))).ok, "no old worker is left"


@pytest.mark.long
def test_futures_are_compared_with_a_commit_or_a_folder(load, runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    latent = {"on_cancel": "[].pop()"}
    edits = {"payer": '"customer"', "fee": 6, "reference": '"sent"'}
    harmful = load(source(**latent, **edits, on_timeout="await screen()"))
    harmless = load(
        source(**latent, field="note: str = ''", middle=PATCH.replace("validate", "screen"))
    )

    (tmp_path / "old").mkdir()
    (tmp_path / "old" / f"{harmless.__name__}.py").write_text(source(**latent))
    report = check_histories(runs, harmless, against="old", strict=True)
    assert (report.ok, [f.kind for f in report.findings]) == (True, ["blocks in both builds"])

    file = tmp_path / f"{harmful.__name__}.py"
    new = file.read_text()
    file.write_text(source(**latent))
    for command in (
        "init -q",
        "add .",
        "-c user.name=test -c user.email=test@localhost commit -qm old",
    ):
        subprocess.run(["git", *command.split()], check=True)
    file.write_text(new)
    found = failures(check_histories(runs[:-1], harmful, against="HEAD"))
    assert {f.kind for f in found} == {"different future"}
    assert {(f.history, f.code) for f in found} == {
        ('pay("bank","customer")', 'pay("customer","customer")'),
        ("5", "6"),
        ('{"reference":"paid"}', '{"reference":"sent"}'),
        ("the run's failure", "screen"),
    }
    with pytest.raises(UsageError, match="neither a folder nor a git commit"):
        check_histories(runs, harmful, against="no-such-branch")


@pytest.mark.parametrize(
    ("parts", "use"),
    [
        ({"on_cancel": "await hold(deposit)"}, None),
        ({"on_cancel": "await release(deposit)"}, "pass it to release"),
        ({"on_timeout": "await release(cents=loan.months * RATE)"}, "pass it to release"),
        ({"on_cancel": "await release(loan.months)"}, None),
    ],
)
def test_a_changed_value_fails_only_if_a_later_step_relies_on_it(load, parts, use):
    def build(rate):
        steps = "".join(
            f"\n@activity\nasync def {name}(cents: int) -> None: ...\n"
            for name in ("hold", "release")
        )
        first = "deposit = loan.months * RATE; await hold(deposit)"
        return load(f"{source(first=first, **parts)}{steps}RATE = {rate}\n")

    loan, held = {"months": 12, "product": "car"}, e.ActivityCompleted(1, Raw(b"null"))
    report = check_histories([history(build(100), "a", loan, held)], build(110))
    errors = [found for found in report.findings if found.severity == "error"]
    assert [(found.kind, use in found.cause, found.history, found.code) for found in errors] == (
        [("changed past", True, "hold(1200)", "hold(1320)")] if use else []
    )
