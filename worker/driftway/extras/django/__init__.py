"""The Django app. Add `"driftway.extras.django"` to `INSTALLED_APPS`.

It provides the `DRIFTWAY` setting, `manage.py dw`, a backend for `django.tasks`, and test helpers.
"""
