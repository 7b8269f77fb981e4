import os
import signal

from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path

from driftway.client import SyncClient
from shop.models import Order
from shop.workflows import Fulfil

workflows = SyncClient()


@transaction.atomic
def place(request, name):
    Order.objects.create(name=name)
    wait = float(request.GET.get("wait", 0))
    run = workflows.start(Fulfil, name, wait, id=name, connection=connection)
    run.signal(Fulfil.note, "kept", connection=connection)
    with transaction.atomic():
        run.signal(Fulfil.note, "undone", connection=connection)
        transaction.set_rollback(True)
    if "die" in request.GET:
        os.kill(os.getpid(), signal.SIGKILL)
    if "refuse" in request.GET:
        transaction.set_rollback(True)
    return HttpResponse(status=201)


urlpatterns = [path("orders/<name>", place)]
