"""Starts and stops the workers of `lmworker up`, as their queues' work comes and goes."""

import logging
import math
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from lmworker.errors import ConfigError, Unavailable
from lmworker.fleet.allocation import Allocation, allocate
from lmworker.fleet.placement import Model, Placement, Replica
from lmworker.fleet.supervisor import Member
from lmworker.host import gpu_claims, health
from lmworker.journal import worker_registry
from lmworker.protocol.reports import FleetStatus, SleepingModel
from lmworker.settings import UpSettings
from lmworker.transport.connection import Connection

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_BELIEVED_SECONDS = 5
_HEALTHY_SECONDS = 120
"""A look at a Redis that is away can take a while."""


def possible_allocations(settings: UpSettings) -> list[Allocation]:
    """Each place where a model could run. Here `workers` limits how many it has, and not which."""
    if settings.claims_dir and (settings.memory_share or 1) < 1:
        raise ConfigError("gives a worker a whole GPU, so it cannot share one", field="claims_dir")
    if gpu_claims.groups(settings):
        return allocate(settings.model_copy(update={"workers": None}))
    return allocate(settings)


class OnDemand:
    """Call `tend` often. Each of `members` runs only while `Placement` has its replica on."""

    def __init__(
        self,
        settings: UpSettings,
        places: Sequence[tuple[UpSettings, list[Allocation]]],
        new_worker: Callable[[UpSettings, Allocation], Member],
        health_file: Path | None,
    ) -> None:
        self._id = uuid.uuid4().hex
        self._connection = Connection(settings.redis_url, settings.key_prefix, patience=0)
        self._health_file = health_file
        self._look_at = 0.0
        self._models: dict[Model, UpSettings] = {}
        self._members: dict[Replica, Member] = {}
        for own, allocations in places:
            model = Model(own.workers or len(allocations), own.idle_timeout)
            self._models[model] = own
            for allocation in allocations:
                # With no share stated, a worker takes all of a GPU, and main memory is not counted.
                share = own.memory_share or (1.0 if allocation.gpus else 0.0)
                replica = Replica(model, allocation.gpus or ("main memory",), share)
                model.replicas.append(replica)
                self._members[replica] = new_worker(own, allocation)
                self._members[replica].dismiss()
        self.members = list(self._members.values())
        self._placement = Placement(list(self._models), settings.min_turn)

    def tend(self) -> None:
        """Look at the queues if it is time to. While Redis is away, nothing changes."""
        if time.monotonic() < self._look_at:
            return
        with suppress(Unavailable):
            self._look()
        if self._health_file:
            with suppress(OSError):
                health.write(self._health_file, "ready", _HEALTHY_SECONDS)
        self._look_at = time.monotonic() + _LOOK_SECONDS

    def close(self) -> None:
        """Take its sleeping models off the list."""
        with suppress(Unavailable):
            self._connection.run(worker_registry.report_sleeping(self._id, [], {}, 0))
        self._connection.close()

    def _look(self) -> None:
        run = self._connection.run
        queues = [own.queue for own in self._models.values()]
        fleet = run(worker_registry.with_queues(run(worker_registry.workers()), queues))
        now = time.monotonic()
        for model, own in self._models.items():
            self._note_state(model, own.queue, fleet, now)
        self._placement.update(now)
        # This comes first, so that a model is never unknown. The first to have a name gets it.
        named = [own for own in reversed(self._models.values()) if own.model_name]
        names = {str(own.model_name): own.queue for own in named}
        sleeping = self._sleeping(fleet)
        run(worker_registry.report_sleeping(self._id, sleeping, names, _BELIEVED_SECONDS))
        for replica, member in self._members.items():
            if replica.state == "on":
                member.summon()
            elif member.is_wanted:
                cause = "makes way for another model" if replica.model.needed else "is idle"
                log.info("%s %s, so it stops", member.name, cause)
                member.dismiss()

    def _note_state(self, model: Model, queue: str, fleet: FleetStatus, now: float) -> None:
        states = {worker.name: worker.state for worker in fleet.on(queue)}
        for replica in list(model.replicas):
            member = self._members[replica]
            state = states.pop(member.name, "loading")
            if member.has_given_up:
                replica.state = "off"
                model.replicas.remove(replica)
            elif replica.state == "stopping" and member.process is None:
                replica.state = "off"
            elif replica.state == "on" and replica.ready_at == math.inf:
                if state != "loading":
                    replica.ready_at = now
                    model.load_seconds = now - replica.started_at
                elif member.has_crashed:  # or it could keep its device for ever
                    replica.ready_at = now
        report = next(each for each in fleet.queues if each.name == queue)
        model.needed = report.workers_needed
        model.busy_at = max(model.busy_at, now - report.idle_seconds)  # a task between two looks
        model.elsewhere = sum(state in ("loading", "ready") for state in states.values())

    def _sleeping(self, fleet: FleetStatus) -> list[SleepingModel]:
        found = []
        reporting = {worker.name for worker in fleet.workers}
        for model, own in self._models.items():
            if any(self._members[replica].name in reporting for replica in model.running):
                continue
            state = "starting" if model.running else "waiting" if model.wants_another else "asleep"
            facts = {"name": own.model_name or own.model, "queue": own.queue, "model": own.model}
            state = state if model.replicas else "failed"
            found.append(SleepingModel(**facts, host=socket.gethostname(), state=state))
        return found
