"""Django looks here for `manage.py dw`."""
