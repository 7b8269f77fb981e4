"""Plain tasks with results: Driftway beside Celery on Redis."""
