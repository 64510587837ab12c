"""Text in, text out. Nothing here knows of Celery or Redis."""
