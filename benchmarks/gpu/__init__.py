"""The engine alone on a GPU, with random weights. It needs no network, Redis or Celery."""
