"""The peer for many callers: what a backend would write by itself."""

import functools
import os

from celery import Celery
from sentence_transformers import SentenceTransformer

URL = os.environ["LMWORKER_REDIS_URL"]
app = Celery(broker=URL, backend=URL)


@functools.cache
def model():
    return SentenceTransformer(os.environ["LMWORKER_MODEL"], device=os.environ["LMWORKER_DEVICE"])


@app.task(name="plain.embed")
def embed(text):
    return model().encode(text, show_progress_bar=False).tolist()
