"""The check compares what stored data meant with what it would mean, with no server."""

import textwrap

import msgspec
import pytest
from msgspec import Raw

from driftway.definition import define
from driftway.model import events as e
from driftway.model.contracts import Contract, StoredContract, contracts_in_force, misfit
from driftway.model.exports import FORMAT, Export
from driftway.release import check, check_histories
from driftway.replay import Deployment, Execution
from tests.space import until

SOURCE = """\
import enum
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypedDict
import msgspec, pydantic
from driftway.workflow import *

class Kind(enum.Enum):
    CHARGE = enum.auto()
    REFUND = enum.auto()

class Point(NamedTuple):
    x: int
    y: int

@dataclass
class Card:
    number: str

@dataclass
class Voucher:
    number: str
    issuer: str = ""

class Buyer(pydantic.BaseModel):
    zip: str
    tier: int = 1

@dataclass
class Line:
    discount: int = 0
    currency: str = "USD"
    unused: int = 0

class Extra(TypedDict, total=False):
    gift: bool

@dataclass
class Order:
    lines: list[Line]
    kinds: dict[Kind, Point]
    paid_by: Card | Voucher
    buyer: Buyer
    extra: Extra
    tags: list[str]

@dataclass
class Quote:
    cents: int = 0

@dataclass
class Vote:
    yes: bool = False
    level: Literal["low", "high"] = "low"

# upcasts

@activity
async def price() -> Quote: ...

@activity(queue="bank")
async def pay(source: str, target: str, *, fee: int = 5) -> None: ...

class Shop(Workflow):
    @signal
    def vote(self, vote: Vote, weight: int = 1) -> None: ...

    @signal
    def note(self, text) -> None: ...

    @query
    def state(self) -> str: ...

    @update
    def total(self) -> int:
        return self.cents + 1

    async def handle(self, order: Order, payer: str, payee: str, dry: bool = True) -> None:
        first = uuid4()
        second = uuid4()
        die = random().randint(1, 6)
        self.gift = order.extra.get("gift")
        self.seen = order.lines[0].currency, order.buyer.tier
        self.cents = 7
        await price()
        await pay("a", "b")
"""
ORDER = {
    "lines": [{"discount": 30, "unused": 4}],
    "kinds": {"2": [3, 4]},
    "paid_by": {"number": "42"},
    "buyer": {"zip": "007"},
    "extra": {"gift": True},
    "tags": ["a", "a"],
}
UPCAST = """
@upcast(Line)
def rename(stored):
    if "discount" in stored:
        stored["percent"] = stored.pop("discount")
    return stored
"""
MEANING, SENDERS, PAST = "changed meaning", "breaks senders", "changed past"
HARMFUL = [
    (["discount: int", "percent: int"], MEANING, "@upcast(Line)"),
    (['"USD"', '"EUR"'], MEANING, "Line.currency"),
    (["bool = True", "bool = False"], MEANING, "parameter dry"),
    (["payer: str, payee: str", "payee: str, payer: str"], MEANING, "parameter payer"),
    (["payer: str, payee: str", "memo: str, payer: str, payee: str = ''"], MEANING, "payee"),
    (["    CHARGE =", "    HOLD = enum.auto()\n    CHARGE ="], MEANING, "meant Kind.REFUND"),
    (["x: int\n    y: int", "y: int\n    x: int"], MEANING, "Point.x"),
    (["class Card:\n", "class Card:\n    cvc: str\n"], MEANING, "read as Voucher"),
    (["zip: str", "zip: int"], MEANING, "converted to int"),
    (["tier: int = 1", "tier: int = 2"], MEANING, "Buyer.tier"),
    (["    gift: bool", "    pass"], MEANING, "still reads gift"),
    (["tags: list", "tags: set"], MEANING, "repeated"),
    (["    cents: int = 0", "    amount: int = 0"], MEANING, "Quote.cents"),
    (["source: str, target: str", "target: str, source: str"], MEANING, "unfinished activity"),
    (["fee: int = 5", "fee: int = 6"], MEANING, "parameter fee"),
    (['"bank"', '"banks"'], "dropped queue", "--queue bank"),
    (["def vote(", "def cast("], SENDERS, 'aliases=["vote"]'),
    (["weight: int = 1", "weight: int"], SENDERS, "weight is missing"),
    (["weight: int = 1", "weight: int = 2"], SENDERS, "default has changed"),
    (["yes: bool", "approved: bool"], SENDERS, "@upcast(Vote)"),
    (['"low", "high"', '"low"'], SENDERS, "vote.level"),
    (["def state(", "def status("], SENDERS, "query state"),
    (['high"] = "low"', 'high"] = "high"'], "unused default", "Vote.level"),
    (["self.cents + 1", "self.cents + 2"], PAST, "update total"),
    (["        first =", "        trace = uuid4()\n        first ="], PAST, "uuid4()"),
    (["first = uuid4()", "pass"], PAST, "uuid4()"),
    (["first = uuid4()\n        second", "second = uuid4()\n        first"], PAST, "uuid4()"),
    (["randint(1, 6)", "randint(1, 20)"], PAST, "random()"),
]
HARMLESS = [
    [],
    ["discount: int", "percent: int", "# upcasts", UPCAST],
    ["    unused: int = 0\n", ""],
    ["unused: int = 0", "unused: int = 9\n    added: list[int] = field(default_factory=list)"],
    ["discount: int = 0", "discount: float | None = 5"],
    ["payer: str, payee: str", "buyer: str, seller: str"],
    ["bool = True", "bool = True, force: bool = False"],
    ["dry: bool", "dry_run: bool"],
    ["REFUND = enum.auto()", "REFUND = enum.auto()\n    HOLD = enum.auto()"],
    ["REFUND", "REPAY"],
    ["class Card:", "class Plastic:", "Card | Voucher", "Voucher | Plastic"],
    ["@dataclass\nclass Line:", "class Line(pydantic.BaseModel):"],
    ["@dataclass\nclass Quote:", "class Quote(msgspec.Struct):"],
    ["tier: int = 1", "tier: int = 1\n    note: str | None = None"],
    ["@signal\n    def vote(", '@signal(aliases=["vote"])\n    def cast('],
    ["self, text)", "self, text: int)"],
    ['"low", "high"', '"low", "mid", "high"'],
    ["first = uuid4()", "renamed = uuid4()"],
    ["self.cents = 7", "self.cents = 7\n        trace = uuid4()"],
    ["        first =", "        if patched('t'):\n            trace = uuid4()\n        first ="],
]


def edited(edits):
    source = SOURCE
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new, 1)
    return source


def stored(contract, fingerprint="f", first=0, last=None):
    return StoredContract(
        kind="workflow", name="Shop", fingerprint=fingerprint, marker="",
        first_loaded_at=first, loaded_at=last or first, contract=contract,
    )  # fmt: skip


@pytest.fixture
def export(load):
    """A run that has had a result and an update, and waits for `pay`."""
    definition = define(load(SOURCE).Shop)
    fingerprint, args = definition.fingerprint, Raw(msgspec.json.encode([ORDER, "Ada", "Bo"]))
    started = e.WorkflowStarted("wf", "run", "Shop", "default", args, None, fingerprint, 2)
    inputs = (
        started,
        e.ActivityCompleted(1, Raw(b'{"cents":9}')),
        e.UpdateReceived("u", "total", Raw(b"[]")),
    )
    execution = Execution(definition, Deployment())
    turns = [e.Turn(at, execution.advance(at, [each])) for at, each in enumerate(inputs, 1)]
    execution.discard()
    export = Export(
        format=FORMAT, workflow_id="wf", run_id="run", type="Shop", queue="default",
        compatibility=None, status="running", start=None, unread=[], fingerprint=fingerprint,
        turns=turns, change_points={}, contracts=(stored(definition.contract, fingerprint),),
    )  # fmt: skip
    return msgspec.json.decode(export.to_json(), type=Export)


def test_each_harmful_edit_fails_with_its_cause_and_cure(load, export):
    for edits, kind, text in HARMFUL:
        report = check_histories([export], load(edited(edits)), strict=True, look_ahead=False)
        found = [f"{f.cause} {f.cure}" for f in report.findings if f.kind == kind]
        assert not report.ok and any(text in each for each in found), (edits, report.findings)


def test_each_harmless_edit_is_silent(load, export):
    for edits in HARMLESS:
        assert (
            check_histories([export], load(edited(edits)), strict=True, look_ahead=False).findings
            == []
        ), edits


def test_a_run_with_no_stored_contract_is_still_replayed(load, export):
    old = msgspec.structs.replace(export, contracts=())
    assert check_histories([old], load(edited(['"USD"', '"EUR"']))).ok
    assert not check_histories([old], load(edited(["unused: int = 0", "unused: str = ''"]))).ok


def test_each_turn_is_read_under_the_contract_that_was_loaded_then():
    first, constant_changed = stored(Contract(), "a", 1, 40), stored(Contract(), "a", 10)
    second = stored(Contract(), "b", 20)
    found = contracts_in_force([first, constant_changed, second], "a", "", [11, 12, 21])
    assert found == [constant_changed, constant_changed, second, first]
    assert contracts_in_force([second], "unknown", "", [11, 21]) == [None, second, second]


def test_a_contract_says_with_no_user_code_whether_arguments_could_fit(load):
    text = msgspec.json.encode(define(load(SOURCE).Shop).contract)
    assert text == msgspec.json.encode(define(load(SOURCE).Shop).contract)
    contract = msgspec.json.decode(text, type=Contract)
    for args, reason in {
        b'[{"yes": true, "other": 1}]': None,
        b"[{}, 2]": None,
        b"[]": "the argument vote is missing",
        b'[{"yes": 1}]': "the argument vote.yes is not bool",
        b"[{}, 2, 3]": "it takes at most 2 arguments, and got 3",
    }.items():
        assert misfit(contract, contract.signals["vote"], Raw(args)) == reason


def test_a_default_from_the_environment_is_kept_out_of_the_contract(load, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "hunter2")
    source = "import os\n" + edited(["fee: int = 5", "key: str = os.environ['SHOP_KEY']"])
    text = msgspec.json.encode(define(load(source).Shop).contract)
    assert b"hunter2" not in text and b"USD" in text


SERVICE = textwrap.dedent("""
    from dataclasses import dataclass
    from driftway.workflow import *

    @dataclass
    class Cursor:
        row: int = 0

    @dataclass
    class Answer:
        by: str

    @activity
    async def ask() -> Answer:
        current_activity().progress(Cursor)
        current_activity().heartbeat(Cursor(5))
        current_activity().complete_later()

    class Sign(Workflow):
        async def handle(self) -> None:
            await ask()

    class Digest(Workflow):
        async def handle(self, topic: str, days: int = 7) -> None: ...
""")


async def test_tokens_progress_schedules_and_delayed_starts_are_checked(space, client, load):
    old = load(SERVICE)
    async with space.worker(old):
        run = await client.start(old.Sign, id="sign")
        await client.start(old.Digest, "late", id="late", delay=3600)
        await client.schedules.create("nightly", old.Digest, "sales", cron="0 3 1 1 *")

        async def waits_for_its_token():
            return [call.state for call in (await run.describe()).pending_activities] == [
                "to be completed from outside"
            ]

        await until(waits_for_its_token)
    for edit, expected in {
        ("by: str", "by: str\n    place: str = ''"): [],
        ("by: str", "by: str\n    place: str"): ["A result may still arrive"],
        ("row: int", "offset: int"): ["Saved heartbeat progress"],
        ("row: int = 0", "row: str = ''"): ["Saved heartbeat progress"],
        ("days: int = 7", "days: int = 1"): ["The input of an unstarted", "The schedule nightly"],
        ("days: int = 7", "days: int"): ["The input of an unstarted", "The schedule nightly"],
        ("class Digest", "class Summary"): ["The schedule nightly", "This build has no workflow"],
    }.items():
        report = await check(client, load(SERVICE.replace(*edit)), look_ahead=False)
        causes = sorted(found.cause for found in report.findings)
        assert len(causes) == len(expected) and all(map(str.startswith, causes, expected)), causes
        assert report.ok == (not expected)
    alone = load(SERVICE.replace("row: int", "offset: int")).ask
    assert [found.kind for found in (await check(client, alone)).findings] == [MEANING]
