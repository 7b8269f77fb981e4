"""The definition of a plain task: a run that calls one activity, and has no code of its own."""

from collections.abc import Awaitable
from functools import cache
from types import MappingProxyType
from typing import Any

from driftway.definition.definition import Definition
from driftway.definition.project import Project
from driftway.model.events import TASK_FINGERPRINT
from driftway.workflow import Activity, Workflow
from driftway.workflow.declare import Interface


class PlainTask(Workflow):
    """The body that all plain tasks share. The engine schedules the call, and passes its future."""

    async def handle(self, call: Awaitable[Any]) -> Any:
        return await call


def define_task(name: str, activity: Activity[..., Any]) -> Definition:
    """Return the definition of the runs whose type is `name`: the activity's name, or an alias."""
    return Definition(
        name=name,
        cls=PlainTask,
        queue=activity.queue,
        interface=Interface(PlainTask.handle, activity.signature, {}),
        fingerprint=TASK_FINGERPRINT,
        change_points=MappingProxyType({}),
        hazards=(),
        mutable_attributes=None,
        reaches=(activity,),
        covered=[],
        project=_project(),
        activity=activity,
    )


@cache
def _project() -> Project:
    return Project(globals())
