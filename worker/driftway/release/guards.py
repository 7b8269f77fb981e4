"""Write the `patched()` guard that cures a divergence, around the user's own statement."""

import re
import textwrap

from driftway.definition import Definition
from driftway.model import events as e
from driftway.model.errors import NondeterminismError
from driftway.model.exports import Export
from driftway.release.statements import statement_at
from driftway.replay.commands.advice import is_gone
from driftway.replay.commands.journal import describe

_Step = e.StepCommand | e.TimerStarted | e.SideEffectRecorded
_CLOSING = ("nothing", "the run's", "continue-as-new")


def guard_for(
    run: Export, definition: Definition, error: NondeterminismError, location: str
) -> str:
    """Return the code to write in place of the statement at `location`, or "" if it is unknown."""
    statement = statement_at(location)
    if statement is None or error.sides is None:
        return ""
    had, asked, _ = error.sides
    steps = [
        event
        for turn in run.turns
        for event in turn.events
        if isinstance(event, _Step) and event.step >= error.step
    ]
    asked_later = any(describe(step) == asked for step in steps[1:])
    gone = bool(steps) and is_gone(steps[0], definition)
    # Timers and side effects have no name, so a later one says nothing about this one.
    reordered = asked_later and not asked.startswith("a ")
    indented = textwrap.indent(statement.text, "    ")
    if (asked.startswith(_CLOSING) and not had.startswith(_CLOSING)) or (gone and asked_later):
        verb, subject = "remove", had
        code = ["if not {}:", f"    ...  # The old code for {had}.", statement.text]
    elif gone or reordered or "(" in had or asked.startswith(_CLOSING):
        verb, subject = "change", had
        code = ["if {}:", indented, "else:", f"    ...  # The old code for {had}."]
    else:
        verb, subject = "add", asked
        code = ["if {}:", indented, "# If this moves or replaces old code, keep that under else."]
    change_id = _unused_id(definition, verb, subject)
    condition = f'patched("{change_id}")'
    handlers = {handler.fn.__name__ for handler in definition.interface.handlers.values()}
    preamble = []
    if not handlers.isdisjoint(statement.scope):
        attribute = f"self.{change_id.replace('-', '_')}"
        preamble = [f"# A handler cannot call patched(). In handle(): {attribute} = {condition}"]
        condition = attribute
    return "\n".join([*preamble, code[0].format(condition), *code[1:]])


def _unused_id(definition: Definition, verb: str, subject: str) -> str:
    words = re.findall(r"[^\W_]+", subject.partition("(")[0].lower())
    base = "-".join([verb, *(word for word in words if word not in ("a", "the", "of"))])
    change_id, number = base, 1
    while change_id in definition.change_points:
        number += 1
        change_id = f"{base}-{number}"
    return change_id
