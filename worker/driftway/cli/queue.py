"""`dw queue:list`, `dw queue:limit` and `dw queue:limits`."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer
from msgspec.json import encode
from typer import Argument, Option

from driftway.cli import output
from driftway.cli.client_runner import with_client
from driftway.cli.options import AsJson
from driftway.client import Client, KeyLimits, QueueLimits, QueueStatus
from driftway.model.durations import seconds_in
from driftway.model.errors import UsageError
from driftway.model.names import in_words, trim

commands = typer.Typer()

_COUNTS = ("workers", "demand", "ready", "running", "soon", "blocked", "unserved")


def _row(status: QueueStatus) -> tuple[str, ...]:
    counts = (f"{getattr(status, name):,}" for name in _COUNTS)
    return (
        status.queue,
        status.marker or "-",
        *counts,
        f"{status.age:,.0f} s" if status.ready else "-",
    )


@commands.command("queue:list")
def list_queues(as_json: AsJson = False) -> None:
    """Show the demand on each queue and build, as an autoscaler sees it."""
    found = with_client(lambda client: client.admin.queues())
    if as_json:
        output.say_json(encode(found))
    elif found:
        head = ("QUEUE", "MARKER", *map(str.upper, _COUNTS), "OLDEST")
        output.say_all(output.table([head, *map(_row, found)]))
    else:
        output.say("No workers and no open runs.")


def _number(text: str, option: str) -> int | None:
    if trim(text).lower() == "off":
        return None
    try:
        return int(trim(text))
    except ValueError:
        raise UsageError(f"{option} is {text!r}. Give a whole number, or off.") from None


def _limit(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _rate(limits: QueueLimits | KeyLimits) -> str:
    return "-" if limits.period is None else f"{limits.rate:,} in {in_words(limits.period)}"


def _limits_row(limits: QueueLimits) -> tuple[str, ...]:
    counts = (
        limits.per_key,
        limits.running,
        limits.full_keys,
        limits.held,
        limits.rate_used,
        limits.open_runs,
    )
    return (limits.queue, _limit(limits.concurrency), _rate(limits), *map(_limit, counts))


def _key_row(queue: str, key: KeyLimits) -> tuple[str, ...]:
    counts = map(_limit, (key.weight, key.open_runs, key.concurrency))
    return (queue, key.key, *counts, _rate(key))


def _say_limits(found: Sequence[QueueLimits]) -> None:
    head = (
        "QUEUE",
        "CONCURRENCY",
        "RATE",
        "PER KEY",
        "RUNNING",
        "FULL KEYS",
        "HELD",
        "RATE USED",
        "OPEN RUNS",
    )
    output.say_all(output.table([head, *map(_limits_row, found)]))
    if keys := [_key_row(limits.queue, key) for limits in found for key in limits.keys]:
        key_head = ("QUEUE", "KEY", "WEIGHT", "OPEN RUNS", "CONCURRENCY", "RATE")
        output.say_all(["", *output.table([key_head, *keys])])


@commands.command("queue:limit")
def limit(
    queue: Annotated[str, Argument(metavar="QUEUE")],
    concurrency: Annotated[
        str | None, Option(metavar="N", help="Activities that run at once; 0 pauses; or off.")
    ] = None,
    rate: Annotated[
        str | None, Option(metavar="N", help="Attempts that may start per period, or off.")
    ] = None,
    period: Annotated[
        str | None,
        Option(metavar="DURATION", help="The rate's period, such as 1min; 1s by default."),
    ] = None,
    per_key: Annotated[
        int | None, Option(metavar="N", help="Activities with one limit_key that run at once.")
    ] = None,
    open_runs: Annotated[
        str | None, Option(metavar="N", help="Runs with one limit_key that may be open, or off.")
    ] = None,
    key: Annotated[
        str | None, Option("--key", metavar="KEY", help="Set this limit key's own limits instead.")
    ] = None,
    weight: Annotated[
        int | None, Option(metavar="N", help="With --key: its share, relative to other keys.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Limit a queue, or one of its limit keys, across all workers.

    A limit that is not given stays as it is.
    """
    given: dict[str, Any] = {}
    if concurrency is not None:
        given["concurrency"] = _number(concurrency, "--concurrency")
    if rate is not None:
        given["rate"] = _number(rate, "--rate")
    if period is not None:
        given["period"] = seconds_in(period, bare=True)
    if per_key is not None:
        given["per_key"] = per_key
    if open_runs is not None:
        given["open_runs"] = _number(open_runs, "--open-runs")
    if weight is not None:
        given["weight"] = weight
    if not given:
        raise UsageError(
            "Give --concurrency, --rate, --per-key, --open-runs or --weight. "
            "`dw queue:limits` shows them."
        )
    limits = with_client(lambda client: client.set_limits(queue, key=key, **given))
    if as_json:
        output.say_json(encode(limits))
    else:
        _say_limits([limits])


@commands.command("queue:limits")
def list_limits(as_json: AsJson = False) -> None:
    """Show each queue's limits, and how much of them is in use."""
    found = with_client(Client.limits)
    if as_json:
        output.say_json(encode(found))
    elif found:
        _say_limits(found)
    else:
        output.say("No queue has limits. Set them with `dw queue:limit`.")
