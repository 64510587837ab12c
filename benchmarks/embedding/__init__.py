"""`make bench-embed`: embeddings through Redis and Celery, against sentence-transformers."""
