"""How a fleet stands: what each worker says of itself, and what its queues hold."""

import shlex
from collections import Counter
from typing import Literal, Self

from pydantic import Field, OnErrorOmit, model_validator

from lmworker.errors import NotFound
from lmworker.protocol.names import NoWorkers, Route, Target, split_model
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
    model_name: str | None = None
    """The name that it announces."""
    adapters: dict[str, bool] = Field(default_factory=dict)
    """Those in its folder, each with whether it is in memory."""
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
    running: int = 0
    workers_needed: int = 0
    idle_seconds: float = 0
    """Since its workers last took a task, up to a day. It is 0 while they have a job."""


class SleepingModel(Reply):
    """A model that `lmworker up` has no worker for now, and will start one for when needed."""

    name: str
    queue: str
    model: str
    host: str
    state: str
    """`asleep`, `waiting` for a device, `starting`, or `failed` for a wrong setting."""


class FleetStatus(Reply):
    """The workers and queues under one key prefix."""

    workers: list[WorkerReport]
    queues: list[QueueReport]
    names: dict[str, Route] = Field(default_factory=dict)
    sleeping: list[SleepingModel] = Field(default_factory=list)
    unreadable_reports: int = 0
    """How many more workers there are, whose reports this release cannot read."""

    def on(self, queue: str) -> list[WorkerReport]:
        """A queue's workers."""
        return [worker for worker in self.workers if worker.queue == queue]

    def models_on(self, queue: str) -> list[str]:
        """One name for each model that is loaded there. Two revisions count as two."""
        names = {each.fingerprint: each.model for each in self.on(queue) if each.fingerprint}
        return sorted(names.values())

    def is_served(self, queue: str) -> bool:
        """Whether a queue has a worker, or will get one when it has work."""
        return bool(self.on(queue)) or self._will_wake(queue)

    def _will_wake(self, queue: str) -> bool:
        return any(each.queue == queue and each.state != "failed" for each in self.sleeping)

    def listed(self, preferred: str) -> dict[str, str]:
        """The names, and the models of the workers that announce none, each with its queue."""
        unnamed = {each.model for each in self.workers if each.model_name not in self.names}
        unnamed |= {each.model for each in self.sleeping if each.name not in self.names}
        targets = self.targets(preferred).items()
        return {model: to.queue for model, to in targets if to.name or model in unnamed}

    def targets(self, preferred: str) -> dict[str, Target]:
        """All that `model` may be: a name, else a worker's model, else a queue.

        The choice among a model's queues is steady, so that a retry finds its job.
        """
        served = [(each.queue, each.model) for each in self.workers]
        served += [(each.queue, each.model) for each in self.sleeping]
        served = [pair for pair in served if not pair[0].startswith(PRIVATE_QUEUES)]
        found = {name: Target(route.queue, name) for name, route in self.names.items()}
        for queue, model in sorted(served, key=lambda pair: (pair[0] != preferred, pair)):
            found.setdefault(model, Target(queue))
        queues = [queue for route in self.names.values() for queue in route.shares]
        for queue in [*queues, *(queue for queue, _ in served)]:
            found.setdefault(queue, Target(queue))
        return found

    def find(self, model: str, preferred: str) -> Target:
        """What a request's `model` stands for, or raise `NotFound` or `NoWorkers`."""
        targets = self.targets(preferred)
        if parts := split_model(model, self.names) or split_model(model, targets):
            return targets[parts[0]]._replace(adapter=parts[1])
        if not targets:
            raise NoWorkers("no worker is up, so none is served", field="model")
        served = ", ".join(sorted(self.listed(preferred)))
        raise NotFound(f"{model[:200]!a} is not served; there is {served}", field="model")

    def warnings(self) -> list[str]:
        """What an operator should see to."""
        found = []
        for queue in self.queues:
            states = [w.state for w in self.on(queue.name)]
            waiting = queue.depth + queue.text_depth
            if waiting and "ready" not in states and not self._will_wake(queue.name):
                counts = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
                cause = f"no worker is ready ({counts})" if states else "no worker"
                found.append(f"the queue {queue.name} has {waiting} waiting, and {cause}")
            if len(models := self.models_on(queue.name)) > 1:
                found.append(
                    f"the queue {queue.name} has {len(models)} different models, and a job may get "
                    f"any of them: {', '.join(models)}"
                )
        for name, route in self.names.items():
            others = sorted(
                {each.queue for each in self.workers if name in (each.model_name, each.model)}
            )
            if others and not any(map(self.is_served, route.shares)):
                found.append(
                    f"the name {name} points at {route.queue}, which has no worker; to follow its "
                    f"workers, run: lmworker models point {shlex.quote(name)} {others[0]}"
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
