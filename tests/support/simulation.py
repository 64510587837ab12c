"""A worker's side of the journal, a step at a time, with no thread and no clock."""

import itertools
import json
from collections import Counter
from dataclasses import dataclass

from celery import Celery

from lmworker.journal.claims import ClaimRequest, Claims, Used, Write
from lmworker.journal.ending import conclude
from lmworker.journal.queue import Pausable, Queue, Taken, Terms
from lmworker.protocol.answer import Answer
from lmworker.settings import Settings
from lmworker.transport.steps import Command
from lmworker.worker.delivery import Delivery

SETTINGS = Settings(model="simulated")
QUEUE = Queue("lmworker")


@dataclass
class Running:
    taken: Taken
    record: object
    request: dict
    generated: int

    def as_pausable(self):
        slot = self.taken.slot
        return Pausable(self.taken.tag, *slot[:2], slot.is_urgent, self.generated >= 256)


class SimulatedWorker:
    """A job's prompt has a token for each character, and its answer has all of `max_tokens`."""

    def __init__(self, run, slots=1, name="w", tokens_per_step=1, queue="lmworker"):
        self.run, self.slots, self.name = run, slots, name
        self.claims = Claims(SETTINGS.model_copy(update={"queue": queue}), name, "simulated")
        self.queue = Queue(queue)
        self.running = {}
        self.started = []
        """The id of each job that it has started or gone on with."""
        self.pauses = 0
        self.max_pause = 600
        self.service = Counter()
        self._tokens_per_step = tokens_per_step
        self._tags = (f"{name}.{number:06d}" for number in itertools.count())
        self._terms = Terms(600_000, 2**24, 2, self.claims.jobs.retention(), 60_000)

    def take(self):
        """Take one message, and return its job's id or None."""
        while True:
            last = {job.taken.slot[:2]: tag for tag, job in self.running.items()}
            pausable = [self.running[tag].as_pausable() for tag in last.values()]
            free = self.slots - len(self.running)
            taken = self.run(self.queue.take(next(self._tags), self._terms, free, pausable))
            if taken != "busy" and not isinstance(taken, Taken):
                return None
            if taken != "busy" and (job_id := self._start(taken)):
                return job_id

    def fill(self):
        while self.take():
            pass

    def step(self):
        self.fill()
        writes = []
        for job in self.running.values():
            count = min(self._tokens_per_step, job.request["max_tokens"] - job.generated)
            prompt = len(job.request["prompt"])
            self.service[job.taken.slot.tenant] += 2 * count + (0 if job.generated else prompt)
            job.generated += count
            write = Write(job.record.id, job.taken.tag, job.record.seq)
            write.used = Used("simulated", prompt, 0, job.generated)
            write.fields = {"started": job.record.now, "generated": job.generated}
            if job.generated == job.request["max_tokens"]:
                write.ending = conclude(job.record, None, Answer(), "length")
            writes.append(write)
        self.run(self.claims.write(writes))
        for write in writes:
            if write.ending:
                self.run(self.running.pop(write.owner).taken.acknowledge())

    def stop(self):
        """Hand every job over, as on SIGTERM."""
        while self.running:
            tag, job = self.running.popitem()
            self.run(self.claims.release(job.record.id, tag))
            self.run(job.taken.give_back(QUEUE))

    def drain(self):
        """Run until nothing more can start, and return the ids in the order of their starts."""
        self.fill()
        while self.running:
            self.step()
            self.fill()
        return self.started

    def _start(self, taken):
        if paused := self.running.pop(taken.slot.pauses, None):
            self.pauses += 1
            self.run(self.claims.pause(paused.record.id, paused.taken.tag))
            self.run(paused.taken.pause(self.max_pause))
        delivery = Delivery(taken.text, taken.tag, taken.now, SETTINGS)
        stock = delivery.kwargs and {
            "digest": "d",
            "tenant": delivery.kwargs.get("tenant", "default"),
        }
        claim = ClaimRequest(delivery.task_id, taken.tag, "message", **stock)
        verdict, record = self.run(self.claims.claim(claim))
        if verdict != "yours":
            self.run(taken.acknowledge())
            return None
        generated = self.run(_field(self.claims.jobs.key(record.id, "record"), "generated"))
        request = delivery.kwargs or json.loads(record.request)
        self.running[taken.tag] = Running(taken, record, request, int(generated or 0))
        self.started.append(record.id)
        return record.id


def _field(key, name):
    return (yield Command(["HGET", key, name]))


def stock_message(job_id, fields, **options):
    """What Celery's own client would push for a generate task."""
    with Celery(broker="memory://", set_as_current=False) as app, app.connection() as connection:
        app.send_task("lmworker.generate", [], fields, task_id=job_id, queue="q", **options)
        return json.dumps(connection.default_channel._get("q"))
