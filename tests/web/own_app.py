"""A user's Celery app, with a queue and routes of its own."""

import os

from celery import Celery

url = os.environ.get("LMWORKER_REDIS_URL")
app = Celery("own", broker=url, backend=url, set_as_current=False)
app.conf.update(task_default_queue="own", task_routes={"note": {"queue": "notes"}})


@app.task(name="shout")
def shout(answer):
    return answer["text"].upper()


@app.task(name="join")
def join(answers):
    return [answer["text"] for answer in answers]


@app.task(name="ask")
def ask(text):
    return f"say:{text}"


@app.task(name="answer")
def answer(text):
    return {"text": text}


@app.task(name="note")
def note(value, key):
    app.backend.client.set(key, value if isinstance(value, str) else value["text"])
