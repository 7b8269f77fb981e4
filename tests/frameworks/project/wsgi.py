import os

from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
application = get_wsgi_application()

from shop.views import workflows  # noqa: E402

workflows.list()  # The client is connected when gunicorn forks.
