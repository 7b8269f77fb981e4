"""Tasks for Django 6. No worker imports this module until one of them is enqueued."""

from django.tasks import task

from shop.models import Order


@task(queue_name="mail")
def confirm(name, *, state):
    return Order.objects.filter(name=name).update(state=state)


@task
async def count():
    return await Order.objects.acount()


@task
def find(name):
    return Order.objects.get(name=name).state


@task(backend="patient", takes_context=True)
def flaky(context):
    if context.attempt < 3:
        raise OSError
    return context.task_result.id
