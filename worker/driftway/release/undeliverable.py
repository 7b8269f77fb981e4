"""Recognise an unread message that no build could read, so that it is not held against this one."""

from msgspec import Raw
from msgspec.structs import replace

from driftway.definition import Definition
from driftway.model import events as e
from driftway.model.contracts import Contract
from driftway.model.exports import Export
from driftway.release.findings import Problem
from driftway.release.lineage import Lineage
from driftway.replay import show_call

_Message = e.SignalReceived | e.UpdateReceived


def set_aside(
    run: Export, definition: Definition, lineage: Lineage
) -> tuple[Export, list[Problem]]:
    """Return the run without its undeliverable messages, and a note for each of them."""
    suspects = [
        entry
        for entry in run.unread
        if isinstance(entry, _Message) and not _accepts(definition.contract, entry)
    ]
    if not suspects:
        return run, []
    # Workers of schema 9 stored no contracts, so their definitions may have accepted anything.
    stored, since = lineage.contracts(run.type), lineage.loaded_since(run.type, run.fingerprint)
    known = {definition.fingerprint, *(found.fingerprint for found in stored)}
    if not known.issuperset([*since, run.fingerprint or definition.fingerprint]):
        return run, []
    strays = [m for m in suspects if not any(_accepts(found.contract, m) for found in stored)]
    unread = [entry for entry in run.unread if entry not in strays]
    return replace(run, unread=unread), [_note(run, message) for message in strays]


def _accepts(contract: Contract, message: _Message) -> bool:
    is_signal = isinstance(message, e.SignalReceived)
    return contract.accepts("signal" if is_signal else "update", message.name, message.args)


def _note(run: Export, message: _Message) -> Problem:
    kind = "signal" if isinstance(message, e.SignalReceived) else "update"
    cause = f"No known build accepts the name or arguments of the unread {kind} {message.name}."
    cure = "If it was mistyped, send the right one. If it is new, deploy the build that has it."
    sent = show_call(message.name, (message.args, Raw()))
    return Problem("undeliverable message", run.type, "", cause, cure, sent)
