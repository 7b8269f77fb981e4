import json
import os

import django

_given = json.loads(os.environ["SHOP_SETTINGS"])

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "shop.views"
INSTALLED_APPS = ["driftway.extras.django", "shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": _given["database"],
    "reports": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
DRIFTWAY = _given["driftway"]

if django.VERSION >= (6, 0):
    TASKS = {
        "default": {
            "BACKEND": "driftway.extras.django.tasks.DriftwayBackend",
            "QUEUES": ["default", "mail"],
        },
        "patient": {
            "BACKEND": "driftway.extras.django.tasks.DriftwayBackend",
            "OPTIONS": {"retry": {"max_attempts": 3, "initial_delay": 0.01}},
        },
    }
