"""Format the results of `dw check`, `dw patches` and `dw rollout:*` as text."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC
from typing import TYPE_CHECKING

from driftway.cli.output import table

if TYPE_CHECKING:  # `dw --help` imports this module, and must not import the engine.
    from driftway.release import (
        AppliedPatches,
        Change,
        Coverage,
        Finding,
        Patch,
        Policy,
        Report,
        Upgrade,
        Wave,
    )

_REASONS_SHOWN = 20
_COMPARISONS = ("different future", "future may differ", "different for new runs")


def runs(count: int, kind: str = "") -> str:
    return f"{count:,} {kind}{kind and ' '}run{'s' * (count != 1)}"


def _fields(fields: Mapping[str, str]) -> Iterator[str]:
    return (f"  {line}" for line in table((label, text) for label, text in fields.items() if text))


def _examples(ids: Sequence[str], count: int) -> str:
    return ", ".join(ids) + (f" and {count - len(ids):,} more" if count > len(ids) else "")


def finding_lines(findings: Sequence[Finding]) -> Iterator[str]:
    for found in findings:
        affected = f", {runs(found.count)}" if found.count else ""
        verdict = "ACCEPTED" if found.accepted else found.severity.upper()
        yield f"{verdict}: {found.kind} in {found.workflow}{affected}"
        yield from _fields(
            {
                "Where": found.location,
                "Cause": found.cause,
                "Path": found.path,
                "Old build" if found.kind in _COMPARISONS else "History": found.history,
                "Code": found.code,
                "Cure": found.cure,
                "Runs": _examples(found.examples, found.count),
                "Id": found.id,
            }
        )
        if found.guard:
            yield "  The guard to write:"
            yield from (f"    {line}" for line in found.guard.splitlines())
        yield ""


def drop_advice(report: Report) -> list[str]:
    """Say how to drop the locked builds whose generated runs have failed a check."""
    failing = (f for f in report.findings if f.severity == "error" and not f.accepted)
    labels = sorted({id.rpartition("/")[0] for found in failing for id in found.examples})
    options = shlex.join(word for label in labels for word in ("--drop", label))
    advice = f"If no run of {' or '.join(labels)} will meet this code, run `dw lock APP {options}`."
    return [advice] if labels else []


def _unmatched_lines(ids: Sequence[str]) -> list[str]:
    return [f"No finding has the id {id}. If it was fixed, stop accepting it." for id in ids]


def _coverage_lines(covered: Coverage) -> Iterator[str]:
    places = f"{covered.places:,} place{'s' * (covered.places != 1)}"
    turns = f"{covered.turns:,} turn{'s' * (covered.turns != 1)}"
    compared = f", and compared {covered.compared:,} with the old build" if covered.compared else ""
    yield f"Looked ahead from {places} where runs wait: simulated {turns}{compared}."
    if covered.incomplete:
        yield f"The search reached its limit in {', '.join(covered.incomplete)}."


def report_lines(report: Report) -> Iterator[str]:
    yield from finding_lines(report.findings)
    yield from _unmatched_lines(report.unmatched)
    if report.accepted_by is not None:
        ids = ", ".join(dict.fromkeys(found.id for found in report.findings if found.accepted))
        record = (
            "See `dw rollout:log`."
            if report.logged
            else "This check cannot write to the rollout log, so this output is the only record."
        )
        yield f"Accepted by {report.accepted_by}: {ids}. {record}"
    for marker, count in report.skipped.items():
        yield f"Left out: {runs(count, 'open')} on {marker}, which this build does not serve."
    if report.look_ahead is not None and report.look_ahead.turns:
        yield from _coverage_lines(report.look_ahead)
    if report.ok and report.replayed:
        yield f"Passed: replayed {runs(report.replayed)}, and this build can take them over."
    elif report.ok:
        yield "Passed, though nothing was replayed."
    elif report.replayed or any(found.severity == "error" for found in report.findings):
        replayed = (
            f"replayed {runs(report.replayed)}" if report.replayed else "nothing was replayed"
        )
        yield f"Failed: {replayed}, and {runs(report.failed)} cannot move to this build."
    else:
        yield (
            "Failed: nothing was replayed, since this build would serve no open run. "
            "Check the namespace and the markers, or pass --allow-empty."
        )


def _versions(counts: Mapping[int, int], verb: str) -> str:
    return ", ".join(f"{n:,} {verb} {version}" for version, n in counts.items()) or "none"


def patch_lines(patches: Sequence[Patch]) -> Iterator[str]:
    for index, patch in enumerate(patches):
        if index:
            yield ""
        keep, closed = patch.next_step == "keep", runs(patch.breaks_closed, "closed")
        yield f"{patch.change_id} in {patch.workflow} ({patch.location})"
        yield from _fields(
            {
                "Open": _versions(patch.open, "on version"),
                "Not reached": _versions(patch.not_reached, "will get version"),
                "Closed": _versions(patch.closed, "on version"),
                "No replay": f"{runs(patch.unreplayable, 'open')}; see `dw check`"
                if patch.unreplayable
                else "",
                "Next step": patch.edit,
                "Waits for runs": _examples(patch.blocking_examples, patch.blocking_runs),
                "Waits for workers": ", ".join(patch.blocking_workers),
                "Safety": ""
                if keep
                else f"Safe for open runs, but breaks queries on {closed}."
                if patch.breaks_closed
                else "Safe for open runs, and for queries on closed ones.",
            }
        )


def applied_lines(result: AppliedPatches) -> Iterator[str]:
    for patch in result.edited:
        yield f"Edited {patch.location}: {patch.edit}"
        if patch.next_step == "raise_min_supported":
            yield "  Those branches can no longer run. Delete them by hand."
        if patch.breaks_closed:
            yield f"  Once deployed, this breaks queries on {runs(patch.breaks_closed, 'closed')}."
    for manual in result.manual:
        yield f"Edit {manual.patch.location} by hand: {manual.patch.edit}"
        yield f"  {manual.reason}"
    for patch in result.waiting:
        yield f"Not yet {patch.location}: {patch.edit} `dw patches` shows what it waits for."
    if result.rejected:
        yield from report_lines(result.report) if result.report else result.error.splitlines()
        for patch in result.rejected:
            yield f"Not kept {patch.location}: {patch.edit}"
        yield "The edited code did not pass the check, so no file was changed."
    elif result.edited:
        yield "The edited code passed the check. Deploy it before you make the next edit."
    else:
        yield "No file was changed."


def upgrade_lines(done: Upgrade) -> Iterator[str]:
    yield from finding_lines(done.findings)
    yield from _unmatched_lines(done.unmatched)
    for id, reason in list(done.reasons.items())[:_REASONS_SHOWN]:
        yield f"{id} stays: {reason}"
    if done.stayed > _REASONS_SHOWN:
        yield f"And {done.stayed - _REASONS_SHOWN:,} more, which --json lists."
    moved, stay = ("Would move", "would stay") if done.dry_run else ("Moved", "stayed")
    route = f"from {done.previous} to {done.compatibility}"
    yield f"{moved} {runs(done.moved)} {route}; {done.stayed:,} {stay}."
    for queue in done.unserved:
        yield (
            f"Warning: on the queue {queue}, {done.compatibility} has work that no live worker can "
            "take. Start one, or move the runs back."
        )


def policy_lines(policies: Sequence[Policy]) -> list[str]:
    from driftway.release.rollouts import describe_policy

    return [f"On the queue {policy.queue}, {describe_policy(policy)}." for policy in policies]


def wave_lines(waves: Sequence[Wave], policies: Sequence[Policy]) -> Iterator[str]:
    head = ("QUEUE", "MARKER", "SHARE", "WORKERS", "OPEN", "BLOCKED", "UNSERVED", "BACKLOG")
    rows = [
        (
            wave.queue,
            wave.marker or "-",
            "-" if wave.share is None else f"{wave.share:g}%",
            *(f"{n:,}" for n in (wave.workers, wave.open, wave.blocked, wave.unserved)),
            f"{wave.backlog:,}",
            "retired" if wave.retired else "yes" if wave.retirable else "no",
        )
        for wave in waves
    ]
    yield from table([(*head, "RETIRABLE"), *rows]) if rows else ["No workers and no open runs."]
    yield from policy_lines(policies)
    for warning in dict.fromkeys(warning for wave in waves for warning in wave.warnings):
        yield f"Warning: {warning}"


def change_lines(changes: Sequence[Change]) -> list[str]:
    rows = [
        (
            str(change.id),
            f"{change.at.astimezone(UTC):%Y-%m-%d %H:%M:%S}",
            change.operator,
            change.action,
            change.queue or "-",
            change.marker or "-",
            change.detail,
        )
        for change in changes
    ]
    head = ("ID", "TIME (UTC)", "OPERATOR", "ACTION", "QUEUE", "MARKER", "DETAIL")
    return table([head, *rows]) if rows else ["No changes."]
