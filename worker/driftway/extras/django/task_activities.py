"""The module that a worker serves for `django.tasks`: an activity for each backend and queue."""

from django.tasks import task_backends

from driftway.extras.django.tasks import DriftwayBackend
from driftway.model.names import DEFAULT_QUEUE

globals().update(
    (served.name, served)
    for backend in task_backends.all()
    if isinstance(backend, DriftwayBackend)
    for served in map(backend.activity_for, sorted(backend.queues or [DEFAULT_QUEUE]))
)
