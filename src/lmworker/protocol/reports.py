"""How a fleet stands: what each worker says of itself, and what its queues hold."""

from collections import Counter
from typing import Literal, Self

from pydantic import Field, OnErrorOmit, model_validator

from lmworker.errors import NotFound
from lmworker.protocol.results import Reply

State = Literal["standby", "loading", "ready", "paused", "draining", "blocked", "stuck"]
PRIVATE_QUEUES = "lmworker-run-"
"""The start of the name of a queue that `lmworker run` has to itself."""


class Histogram(Reply):
    """Seconds. `counts` has one more item than `bounds`, for what is above them all."""

    bounds: list[float]
    counts: list[int]
    total: float

    @model_validator(mode="after")
    def _has_a_count_for_each_bucket(self) -> Self:
        if self.bounds != sorted(set(self.bounds)) or len(self.counts) != len(self.bounds) + 1:
            raise ValueError("the counts do not fit the bounds")
        return self


class WorkerReport(Reply):
    """What a worker says of itself. Facts about its model are None until that has loaded."""

    name: str
    queue: str
    state: str
    problem: str | None = None
    """What keeps it from working, as the rest of a sentence that starts with its name."""
    model: str
    fingerprint: str | None = None
    engine: str | None = None
    device: str
    gpus: tuple[str, ...] = ()
    """Their UUIDs."""
    running: int = 0
    capacity: int = 0
    kv_usage: float | None = None
    tokens_per_second: float = 0
    uptime_seconds: float
    webhook_hosts: tuple[str, ...] = ()
    # A metric in a form from another release is left out, and the rest of the report stands.
    counters: dict[str, OnErrorOmit[int]] = Field(default_factory=dict)
    histograms: dict[str, OnErrorOmit[Histogram]] = Field(default_factory=dict)

    @property
    def location(self) -> str:
        """The device, with the start of each GPU's UUID, as every pinned worker has `cuda:0`."""
        return " ".join([self.device, *(uuid[:12] for uuid in self.gpus)])


class QueueReport(Reply):
    """A queue, with its second queue for text tasks."""

    name: str
    depth: int
    text_depth: int
    oldest_wait_seconds: float
    outcomes: dict[str, int]
    """How many jobs have ended, by finish reason or error code."""


class FleetStatus(Reply):
    """The workers and queues under one key prefix."""

    workers: list[WorkerReport]
    queues: list[QueueReport]
    unreadable_reports: int = 0
    """How many more workers there are, whose reports this release cannot read."""

    def on(self, queue: str) -> list[WorkerReport]:
        """A queue's workers."""
        return [worker for worker in self.workers if worker.queue == queue]

    def models_on(self, queue: str) -> list[str]:
        """One name for each model that is loaded there. Two revisions count as two."""
        names = {each.fingerprint: each.model for each in self.on(queue) if each.fingerprint}
        return sorted(names.values())

    def queues_by_model(self, preferred: str) -> dict[str, str]:
        """Where each model is served. The choice is steady, so that a retry finds its job."""
        queues: dict[str, str] = {}
        for worker in sorted(self.workers, key=lambda w: (w.queue != preferred, w.queue)):
            if not worker.queue.startswith(PRIVATE_QUEUES):
                queues.setdefault(worker.model, worker.queue)
        return queues

    def queue_for(self, model: str, preferred: str) -> str:
        """The queue of a model that is named by itself or by its queue, or raise `NotFound`."""
        queues = self.queues_by_model(preferred)
        if model not in queues and model not in queues.values():
            served = ", ".join(sorted(queues))
            raise NotFound(f"{model[:200]!a} is not served; there is {served}", field="model")
        return queues.get(model, model)

    def warnings(self) -> list[str]:
        """What an operator should see to."""
        found = []
        for queue in self.queues:
            states = [w.state for w in self.on(queue.name)]
            waiting = queue.depth + queue.text_depth
            if waiting and "ready" not in states:
                others = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
                cause = f"no worker is ready ({others})" if states else "no worker"
                found.append(f"the queue {queue.name} has {waiting} waiting, and {cause}")
            if len(models := self.models_on(queue.name)) > 1:
                found.append(
                    f"the queue {queue.name} has {len(models)} different models, and a job may get "
                    f"any of them: {', '.join(models)}"
                )
        found += [
            f"{each.name} is stuck in a step" for each in self.workers if each.state == "stuck"
        ]
        if self.unreadable_reports:
            found.append(
                f"{self.unreadable_reports} of the workers' reports cannot be read, so those "
                "workers are not listed; they may run a later release of lmworker"
            )
        found += [f"{each.name} {each.problem}" for each in self.workers if each.problem]
        names = Counter(each.name for each in self.workers)
        return found + [f"{n} workers are named {name}" for name, n in names.items() if n > 1]
