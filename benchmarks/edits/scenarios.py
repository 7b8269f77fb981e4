"""What happens to the runs of each application, and the business rules that they must keep."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from benchmarks.edits.world import Entry


@dataclass(frozen=True)
class Move:
    """One thing that the outside does to a run. `args` is plain JSON, as any sender may send it."""

    kind: Literal["start", "signal", "update", "query", "complete", "cancel", "wait"]
    name: str = ""
    args: tuple[object, ...] = ()
    before_patches: bool = False
    """For a start: the run begins on a build that is older than the application's patches."""


Script = tuple[Move, ...]
Rule = Callable[[list[Entry]], bool]

WAIT = Move("wait")
"""Time passes, until every timer that is now running has fired."""
CANCEL = Move("cancel")


@dataclass(frozen=True)
class Application:
    name: str
    """The name of its module in `corpus`."""
    scripts: tuple[Script, ...]
    rules: tuple[Rule, ...] = ()


def start(name: str, *args: object, before_patches: bool = False) -> Move:
    return Move("start", name, args, before_patches)


def signal(name: str, *args: object) -> Move:
    return Move("signal", name, args)


def update(name: str, *args: object) -> Move:
    return Move("update", name, args)


def query(name: str) -> Move:
    return Move("query", name)


def complete(activity: str, result: object) -> Move:
    return Move("complete", activity, (result,))


def _values(entries: list[Entry], name: str) -> list[tuple[object, ...]]:
    return [entry.values for entry in entries if entry.name == name]


def refunds_match_charges(entries: list[Entry]) -> bool:
    charges = _values(entries, "charge")
    return not charges or all(refund in charges for refund in _values(entries, "refund"))


def total_is_what_was_billed(entries: list[Entry]) -> bool:
    billed = sum(cents for _, cents in _values(entries, "bill"))
    return all(total == billed for (total,) in _values(entries, "completed"))


def reversals_match_debits(entries: list[Entry]) -> bool:
    return all(undo in _values(entries, "debit") for undo in _values(entries, "reverse"))


def one_reference(entries: list[Entry]) -> bool:
    return len({values[2] for name in ("debit", "credit") for values in _values(entries, name)}) < 2


def publishes_what_was_encoded(entries: list[Entry]) -> bool:
    encoded = {f"{video}/{profile}" for video, profile in _values(entries, "encode")}
    return all(set(urls) == encoded for _, *urls in _values(entries, "publish"))


def pays_what_was_quoted(entries: list[Entry]) -> bool:
    quotes = _values(entries, "update quote")
    return all([(cents,)] == quotes[-1:] for _, cents in _values(entries, "pay"))


def no_lesson_twice(entries: list[Entry]) -> bool:
    return len(set(mails := _values(entries, "mail"))) == len(mails)


def unlocks_what_was_locked(entries: list[Entry]) -> bool:
    return _values(entries, "lock") == _values(entries, "unlock")


def one_machine(entries: list[Entry]) -> bool:
    booted = {name for _, name in _values(entries, "boot")}
    return all(
        values[0] in booted for name in ("poll", "register") for values in _values(entries, name)
    )


def sells_to_the_confirmed_bidder(entries: list[Entry]) -> bool:
    bids = _values(entries, "confirm")
    return all([(buyer, amount)] == bids[-1:] for buyer, _, amount in _values(entries, "settle"))


_ORDER = {"sku": "lamp", "cents": 4000, "address": "1 Quay", "discount": 30, "channel": "app"}
_CLAIM = {"employee": "eve", "amount": 400, "manager": "max", "memo": "Train"}
_ITEM = {"sku": "rope", "cents": 700, "quantity": 8, "gift_note": "Enjoy"}
_USER = {"address": "ada@example.com", "locale": "fr", "referrer": "bob"}
_LOT = {"title": "a clock", "seller": "sam", "reserve": 100}

APPLICATIONS = (
    Application(
        "checkout",
        (
            (start("Checkout", _ORDER), WAIT),
            (start("Checkout", {"sku": "desk", "cents": 9000, "currency": "GBP"}), WAIT),
            (start("Checkout", _ORDER), CANCEL),
        ),
        (refunds_match_charges,),
    ),
    Application(
        "expenses",
        (
            (start("ExpenseApproval", {"employee": "eve", "amount": 45}), WAIT),
            (
                start("ExpenseApproval", _CLAIM),
                query("progress"),
                signal("decide", {"approved": True, "by": "max", "comment": None}),
            ),
            (
                start("ExpenseApproval", {"employee": "eve", "amount": 900}),
                WAIT,
                signal("decide", {"by": "dora", "comment": "No receipt"}),
            ),
            (start("ExpenseApproval", _CLAIM), WAIT, WAIT),
        ),
    ),
    Application(
        "subscription",
        (
            (
                start("Subscription", {"customer": "acme", "seats": 3}),
                signal("change_plan", "team"),
                WAIT,
                WAIT,
                signal("stop"),
                WAIT,
            ),
            (
                start("Subscription", {"customer": "zed", "plan": "team"}),
                signal("change_plan", "basic"),
                WAIT,
                signal("stop"),
                WAIT,
            ),
        ),
        (total_is_what_was_billed,),
    ),
    Application(
        "transfer",
        (
            (start("Transfer", "ann", "bob", 1000, 1), WAIT),
            (start("Transfer", "ann", "bob", 250, 2, False),),
            (start("Transfer", "ann", "closed", 700, 1), WAIT),
            (start("Transfer", "ann", "bob", 1000, 1), CANCEL),
        ),
        (reversals_match_debits, one_reference),
    ),
    Application(
        "transcode",
        ((start("Transcode", "talk"), WAIT), (start("Transcode", "silent-film"), WAIT)),
        (publishes_what_was_encoded,),
    ),
    Application(
        "fulfilment",
        (
            (
                start("Fulfilment", [{"code": "a", "fragile": True}, {"code": "b", "kilos": 25}]),
                WAIT,
                WAIT,
            ),
            (start("Fulfilment", [{"code": "c", "kilos": 80}, {"code": "d"}], "south"), WAIT),
        ),
    ),
    Application(
        "cart",
        (
            (
                start("Cart", "ada"),
                update("add", _ITEM),
                update("quote", 100),
                signal("pay", "visa"),
            ),
            (
                start("Cart", "bob"),
                update("add", {"sku": "lamp", "cents": 4000}),
                update("add", _ITEM | {"quantity": 50}),
                update("quote"),
                query("skus"),
                WAIT,
            ),
        ),
        (pays_what_was_quoted,),
    ),
    Application(
        "onboarding",
        (
            (start("Onboarding", _USER), WAIT, WAIT),
            (start("Onboarding", {"address": "bo@example.com"}), WAIT, signal("unsubscribe"), WAIT),
            (start("Onboarding", _USER, before_patches=True), WAIT, WAIT),
        ),
        (no_lesson_twice,),
    ),
    Application(
        "contract",
        (
            (
                start("Contract", "acme", "olga"),
                complete("request_signature", {"answer": "signed", "signer": "cy", "copies": 3}),
                WAIT,
            ),
            (
                start("Contract", "zed", "olga"),
                complete("request_signature", {"answer": "signed"}),
                WAIT,
            ),
            (
                start("Contract", "zed", "omar"),
                complete("request_signature", {"answer": "declined"}),
            ),
        ),
    ),
    Application(
        "provisioning",
        (
            (start("Provision", {"image": "debian", "region": "us", "cores": 8}), WAIT),
            (start("Provision", {"image": "broken"}), WAIT, WAIT, WAIT),
            (start("Provision", {"image": "debian"}), CANCEL),
        ),
        (unlocks_what_was_locked, one_machine),
    ),
    Application(
        "auction",
        (
            (
                start("Auction", _LOT),
                signal("bid", "ann", 100),
                signal("bid", "bob", 104, 2),
                signal("bid", "cy", 110),
                WAIT,
            ),
            (start("Auction", _LOT), signal("bid", "ann", 60), query("standing"), WAIT),
            (start("Auction", {"title": "a vase", "seller": "sue"}), signal("bid", "di", 9), WAIT),
        ),
        (sells_to_the_confirmed_bidder,),
    ),
    Application(
        "incident",
        (
            (
                start("Incident", {"service": "api", "severity": 2, "runbook": "wiki/api"}),
                update("acknowledge", "pat"),
                update("acknowledge", "sid"),
                signal("resolve", "disk", "database"),
            ),
            (
                start("Incident", {"service": "mail"}),
                WAIT,
                update("acknowledge", "sid"),
                signal("resolve", "quota"),
            ),
        ),
    ),
)
