"""A backend for `django.tasks`, which needs Django 6. Each task runs as a durable plain task."""

import os
import socket
import traceback
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property, partial
from typing import Any, TypedDict, cast

from django.db import connections, transaction
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json
from django.utils.module_loading import import_string

from driftway.client import Description, RunNotFoundError, SyncClient, UsageError
from driftway.extras.django import conf
from driftway.model.events import ActivityFailed
from driftway.model.failures import Failure
from driftway.model.ids import new_id
from driftway.model.names import DEFAULT_QUEUE
from driftway.model.payloads.serializer import decode_shown
from driftway.store.drivers import Driver
from driftway.workflow import Activity, ApplicationError, Retry, activity, current_activity
from driftway.workflow.attempt import UnreadableProgressError

_NAME = "django_task"
_CLASS_PATH = "exception_class_path"
_STARTED_AT = "started_at"
_NO_RETRY = {"max_attempts": 1}  # As on Django's other backends. A task may not be safe to repeat.


class _Call(TypedDict):
    """A task's stored form."""

    path: str
    backend: str
    queue: str
    args: list[Any]
    kwargs: dict[str, Any]
    enqueued_at: str
    run_after: str | None
    priority: int


class _Finished(TypedDict):
    value: Any
    started_at: str
    workers: list[str]


class UnknownTaskError(UnreadableProgressError):
    """This build lacks the task. As with unreadable progress, it waits for a build that has it."""


@cache
def _client() -> SyncClient:
    return SyncClient()


class DriftwayBackend(BaseTaskBackend):
    """Runs Django's tasks on Driftway's workers. `OPTIONS` are those of `@activity`.

    ```python
    TASKS = {"default": {"BACKEND": "driftway.extras.django.tasks.DriftwayBackend"}}
    ```
    """

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def activity_for(self, queue: str) -> Activity[[_Call], _Finished]:
        """Return the activity that runs this backend's tasks on a queue."""
        if not self.queues:  # Any name is allowed, so no worker could know them all.
            queue = DEFAULT_QUEUE
        if queue not in self._activities:
            options: Any = {"retry": _NO_RETRY, **self.options, "queue": queue}
            if isinstance(options["retry"], Mapping):
                options["retry"] = Retry(**options["retry"])
            declare: Callable[..., Any] = activity(name=f"{_NAME}.{self.alias}.{queue}", **options)
            self._activities[queue] = declare(_run)
        return self._activities[queue]

    @cached_property
    def _activities(self) -> dict[str, Activity[[_Call], _Finished]]:
        return {}

    def enqueue(
        self, task: "Task[Any, Any]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "TaskResult[Any, Any]":
        """Start the task. Inside `atomic`, it exists only if the transaction commits."""
        self.validate_task(task)
        call = _Call(
            path=task.module_path,
            backend=self.alias,
            queue=task.queue_name,
            args=[normalize_json(arg) for arg in args],
            kwargs={name: normalize_json(value) for name, value in kwargs.items()},
            enqueued_at=timezone.now().isoformat(),
            run_after=None if task.run_after is None else task.run_after.isoformat(),
            priority=task.priority,
        )
        result = _result(task, new_id(), call)
        start = partial(
            _client().start,
            self.activity_for(task.queue_name),
            call,
            id=result.id,
            priority=task.priority or None,  # With the default, one in OPTIONS applies.
            at=task.run_after and task.run_after.astimezone(),
            attributes={"task": task.module_path},
        )
        connection = connections[conf.database_alias()]
        # The blocks with which TestCase wraps a test are not the application's.
        if all(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks):
            start()
        elif Driver.django_stand_in is not None or conf.holds_runs(_client().settings):
            start(connection=connection)
        else:
            transaction.on_commit(start, using=connection.alias)
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> "TaskResult[Any, Any]":
        try:
            run = _client().run(result_id).describe()
        except (RunNotFoundError, UsageError):
            raise TaskResultDoesNotExist(result_id) from None
        if not run.type.startswith(f"{_NAME}.{self.alias}."):
            raise TaskResultDoesNotExist(result_id)
        [call] = run.args
        events = _client().run(result_id).history() if run.status == "failed" else []
        attempts = sum(e.event.attempt for e in events if isinstance(e.event, ActivityFailed))
        return _described(_result(_task_of(call), result_id, call), run, attempts)


def _task_of(call: _Call) -> "Task[Any, Any]":
    try:
        found = import_string(call["path"])
    except ImportError as error:
        raise UnknownTaskError(f"This build has no task {call['path']}: {error}") from error
    if not isinstance(found, Task):
        raise UnknownTaskError(f"{call['path']} is not marked @task in this build.")
    run_after = datetime.fromisoformat(call["run_after"]) if call["run_after"] else None
    return found.using(
        backend=call["backend"],
        queue_name=call["queue"],
        run_after=run_after,
        priority=call["priority"],
    )


def _result(task: "Task[Any, Any]", id: str, call: _Call) -> "TaskResult[Any, Any]":
    return TaskResult(
        task=task,
        id=id,
        status=TaskResultStatus.READY,
        enqueued_at=datetime.fromisoformat(call["enqueued_at"]),
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=call["args"],
        kwargs=call["kwargs"],
        backend=call["backend"],
        errors=[],
        worker_ids=[],
    )


def _update(result: "TaskResult[Any, Any]", **fields: object) -> None:
    for name, value in fields.items():  # It is frozen. Django's own backends do the same.
        object.__setattr__(result, name, value)


def _worker_ids(attempts: int, last: str | None = None) -> list[str]:
    """Django counts attempts by this list. The workers of failed attempts are not recorded."""
    return [""] * (attempts - 1) + [last or ""] if attempts else []


def _after_failure(failure: Failure) -> dict[str, Any]:
    """Return the fields of a task's result that its latest failure gives."""
    details = decode_shown(failure.details) if failure.details else None
    began = None
    if isinstance(details, dict) and {_CLASS_PATH, _STARTED_AT} <= details.keys():
        began = datetime.fromisoformat(details[_STARTED_AT])
        path = details[_CLASS_PATH]
    elif failure.type == "TimeoutError":
        path = "builtins.TimeoutError"
    else:
        path = "driftway.workflow.ApplicationError"
    error = TaskError(exception_class_path=path, traceback=failure.traceback or str(failure))
    return {"errors": [error], "started_at": began, "last_attempted_at": began}


def _described(
    result: "TaskResult[Any, Any]", run: Description, attempts: int
) -> "TaskResult[Any, Any]":
    """Fill in the result from its run. `attempts` is what the run's history has recorded."""
    _update(result, finished_at=run.closed_at, worker_ids=_worker_ids(attempts))
    if run.status == "completed":
        began = datetime.fromisoformat(run.result["started_at"])
        _update(result, status=TaskResultStatus.SUCCESSFUL, _return_value=run.result["value"])
        _update(result, started_at=began, last_attempted_at=began, worker_ids=run.result["workers"])
    elif run.closed_at is not None:
        failure = run.failure or Failure("ApplicationError", f"The run was {run.status}.")
        _update(result, status=TaskResultStatus.FAILED, **_after_failure(failure))
    for pending in run.pending_activities:
        running = pending.state in ("running", "cancelling")
        _update(
            result,
            status=TaskResultStatus.RUNNING if running else TaskResultStatus.READY,
            worker_ids=_worker_ids(pending.attempt - (not running), pending.worker),
            **({} if pending.last_failure is None else _after_failure(pending.last_failure)),
        )
    return result


def _run(call: _Call) -> _Finished:
    attempt, task, now = current_activity(), _task_of(call), timezone.now()
    result, sender = _result(task, attempt.workflow_id or "", call), type(task.get_backend())
    workers = _worker_ids(attempt.attempt, f"{socket.gethostname()}:{os.getpid()}")
    running = TaskResultStatus.RUNNING
    _update(result, status=running, started_at=now, last_attempted_at=now, worker_ids=workers)
    task_started.send(sender, task_result=result)
    context: list[Any] = [TaskContext(task_result=result)] if task.takes_context else []
    try:
        value = normalize_json(task.call(*context, *result.args, **result.kwargs))
    except Exception as error:
        kind = type(error)
        path = f"{kind.__module__}.{kind.__qualname__}"
        result.errors.append(TaskError(exception_class_path=path, traceback=traceback.format_exc()))
        _update(result, status=TaskResultStatus.FAILED, finished_at=timezone.now())
        task_finished.send(sender, task_result=result)
        if isinstance(error, ApplicationError):
            raise
        # A stored failure has only the class's short name, and Django wants its import path.
        policy = cast(DriftwayBackend, task.get_backend()).activity_for(task.queue_name).policy
        raise ApplicationError(
            str(error),
            type=kind.__name__,
            retryable={base.__name__ for base in kind.__mro__}.isdisjoint(policy.non_retryable),
            details={_CLASS_PATH: path, _STARTED_AT: now.isoformat()},
        ) from error
    successful = TaskResultStatus.SUCCESSFUL
    _update(result, status=successful, finished_at=timezone.now(), _return_value=value)
    task_finished.send(sender, task_result=result)
    return _Finished(value=value, started_at=now.isoformat(), workers=workers)
