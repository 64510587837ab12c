"""What each task does, with nothing of Celery in it: validate, call the runtime, record."""
