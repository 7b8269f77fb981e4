"""Connects Driftway's settings to Django's."""

from typing import Any

from django.apps import AppConfig
from django.core.signals import setting_changed

from driftway.extras.django import conf
from driftway.model.config.settings import ServerOverrides, set_default_variables

# Now, and not in `ready`, because another app's models may create a client as they are imported.
set_default_variables(conf.variables)


def _reload_clients(*, setting: str, **_: Any) -> None:
    if setting == "DRIFTWAY":
        ServerOverrides.changes += 1


class DriftwayConfig(AppConfig):
    name = "driftway.extras.django"
    label = "driftway"
    verbose_name = "Driftway"

    def ready(self) -> None:
        conf.variables()  # Refuse a wrong setting now, and not in the first request.
        setting_changed.connect(_reload_clients)
