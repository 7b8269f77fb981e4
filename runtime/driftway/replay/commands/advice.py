"""What to tell the user when the code and history differ at a step."""

from driftway.definition import Definition
from driftway.definition.call_sites import CallSite
from driftway.model.events import (
    ActivityScheduled,
    ChildStarted,
    SideEffectRecorded,
    StepCommand,
    TimerStarted,
)
from driftway.workflow import Activity

GUARD = "Guard the change with patched(), or go back to the code that began this run."


def is_gone(
    recorded: StepCommand | TimerStarted | SideEffectRecorded,
    definition: Definition,
) -> bool:
    """Return whether this build's workflow seems to have no call that makes the recorded step."""
    if isinstance(recorded, ActivityScheduled | ChildStarted):
        return all(
            recorded.name != (used.name if isinstance(used, Activity) else used.workflow_name)
            for used in (definition.cls, *definition.reaches)
        )
    sites = map(CallSite.parse, recorded.origin.split(" ")[1:2])
    return any(definition.call_sites.location_of(site.statement) is None for site in sites)


def rename_advice(recorded: object, kind: type, name: str | None, definition: Definition) -> str:
    """Return the advice for a step that may only have been renamed, or "" if it has not been."""
    if not isinstance(recorded, ActivityScheduled | ChildStarted) or type(recorded) is not kind:
        return ""
    old = recorded.name
    if old == name or not is_gone(recorded, definition):
        return ""
    keep = f'@activity(name="{old}") or aliases=["{old}"]'
    if isinstance(recorded, ChildStarted):
        keep = f'class {name}(Workflow, name="{old}")'
    return (
        f"If {old} was renamed to {name}, keep its old name with {keep}. "
        "If it was replaced or removed, guard the change with patched()."
    )
