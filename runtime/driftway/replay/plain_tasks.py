"""Starts a plain task: a run that schedules one activity, and ends with its outcome.

The arguments and the result pass through as JSON, and only the activity's attempt decodes them. So
no edit to the activity can change how such a run replays.
"""

from contextvars import Context

from driftway.model.errors import NondeterminismError, UsageError
from driftway.model.events import ActivityScheduled, WorkflowStarted
from driftway.replay.runtime import WorkflowRuntime


def start_task(runtime: WorkflowRuntime, started: WorkflowStarted) -> None:
    state, task, name = runtime.state, started.task, started.workflow_type
    definition = state.definition
    assert definition.activity is not None
    if state.main is not None:
        raise NondeterminismError("The history is damaged: it starts twice. Reset the run.")
    if task is None or (task.by_name and state.live and name in state.deployment.workflow_names):
        raise UsageError(
            f"This run is of the workflow {name}, and this build has only an activity of that "
            "name. Start a worker that has the workflow."
        )
    state.start(started)
    number = state.next_step("An activity")
    if state.replaying:
        command = runtime.journal.match(ActivityScheduled, number, name)
    else:
        policy = task.applied_to(definition.activity.policy)
        command = ActivityScheduled(number, name, started.args, task.keywords, None, policy)
        state.events.append(command)
    body = definition.interface.body(None, runtime.steps.open_undecoded(command))
    state.main = runtime.loop.new_task(body, 0, Context())
    runtime.lifecycle.run_code()
