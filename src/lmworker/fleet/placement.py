"""Decides which of a host's models have its devices. It knows nothing of processes or of Redis.

A model has a **replica** for each place where it could run, and most of them are off. Room goes:

1. to each model that has work and no replica on, in the order in which they began to wait;
2. to models that need more replicas;
3. to idle models that have no `idle_timeout`.

The first kind can stop others: at once a second replica, soon an idle one, and a busy one once it
has had its turn. It reserves the room that it waits for, so smaller models cannot starve it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

_TURN_IN_LOADS = 5
"""A turn lasts this many times the model's loading, so changes take a sixth of the time at most."""
_SHORTEST_IDLE = 1.0
_ROUNDING = 1e-9


@dataclass(eq=False)
class Replica:
    """One place where a model could run."""

    model: "Model"
    devices: tuple[str, ...]
    share: float
    """Of each device's memory."""
    state: Literal["off", "on", "stopping"] = "off"
    started_at: float = 0
    ready_at: float = math.inf


@dataclass(eq=False)
class Model:
    """Its caller keeps `needed`, `elsewhere` and `busy_at` up to date."""

    most_replicas: int
    idle_timeout: float | None
    replicas: list[Replica] = field(default_factory=list)
    needed: int = 0
    """How many workers its queue needs."""
    elsewhere: int = 0
    """How many of them other hosts have."""
    load_seconds: float = 0
    busy_at: float = -math.inf
    """When it last had work."""
    all_needed_at: float = -math.inf
    """When it last needed every replica that was on."""
    waiting_since: float = math.inf

    @property
    def running(self) -> list[Replica]:
        """Its replicas that are on."""
        return [replica for replica in self.replicas if replica.state == "on"]

    @property
    def wants_another(self) -> bool:
        """Whether its work calls for one more replica."""
        wanted = min(self.needed - self.elsewhere, self.most_replicas, len(self.replicas))
        return len(self.running) < wanted


_GivesWayAt = Callable[[Replica, Model], float]
"""From when a replica may be stopped for a model."""


class Placement:
    """`update` turns replicas `on` and `stopping`. Its caller turns them `off` as they go."""

    def __init__(self, models: list[Model], min_turn: float) -> None:
        self._models = models
        self._min_turn = min_turn
        self._now = 0.0
        self._unreserved: dict[str, float] = {}
        """For each device that a model waits for, the room that others may take meanwhile."""

    def update(self, now: float) -> None:
        """Decide for this moment."""
        self._now = now
        self._unreserved = {}
        for model in self._models:
            self._note_demand(model)
            self._stop_if_idle(model)
        waiting = [model for model in self._models if model.waiting_since <= now]
        for model in sorted(waiting, key=lambda model: model.waiting_since):
            self._place(model, self._for_a_first_replica, waits=True)
        for model in sorted(self._models, key=lambda model: len(model.running)):
            if model.running and model.wants_another:
                self._place(model, self._for_another_replica, waits=False)
        for model in self._models:
            if model.idle_timeout is None and not model.running:
                self._start_in_free_room(model)

    def _note_demand(self, model: Model) -> None:
        if model.needed:
            model.busy_at = self._now
        if model.needed >= len(model.running):
            model.all_needed_at = self._now
        if model.running or not model.wants_another:
            model.waiting_since = math.inf
        else:
            model.waiting_since = min(model.waiting_since, self._now)

    def _stop_if_idle(self, model: Model) -> None:
        if model.idle_timeout is None or self._now < model.all_needed_at + model.idle_timeout:
            return
        was_just_used = self._now < model.busy_at + model.idle_timeout
        for replica in model.running[max(model.needed, int(was_just_used)) :]:
            replica.state = "stopping"

    def _place(self, model: Model, gives_way_at: _GivesWayAt, waits: bool) -> None:
        if self._start_in_free_room(model):
            return
        options = []
        for replica in model.replicas:
            if replica.state != "on" and self._unreserved.keys().isdisjoint(replica.devices):
                victims = self._victims(replica, gives_way_at)
                times = [gives_way_at(each, model) for each in victims if each.state == "on"]
                times += self._last_replicas_times(victims)
                options.append((max(times, default=-math.inf), len(times), replica, victims))
        if not options:
            return
        due_at, _, replica, victims = min(options, key=lambda option: option[:2])
        if due_at <= self._now:
            for victim in victims:
                victim.state = "stopping"
        elif not waits:
            return
        for device in replica.devices:
            afterwards = self._room(device, without=victims) - replica.share
            self._unreserved[device] = min(self._room(device), afterwards)

    def _start_in_free_room(self, model: Model) -> bool:
        def room_for(replica: Replica) -> float:
            return min(self._unreserved.get(each, self._room(each)) for each in replica.devices)

        fitting = [
            replica
            for replica in model.replicas
            if replica.state == "off" and replica.share <= room_for(replica) + _ROUNDING
        ]
        if not fitting:
            return False
        replica = min(fitting, key=room_for)  # the tightest fit leaves whole devices free
        replica.state = "on"
        replica.started_at = self._now
        replica.ready_at = math.inf
        model.all_needed_at = self._now
        model.waiting_since = math.inf
        for device in self._unreserved.keys() & replica.devices:
            self._unreserved[device] -= replica.share
        return True

    def _victims(self, replica: Replica, gives_way_at: _GivesWayAt) -> list[Replica]:
        """The replicas that must go to make room. Those that could stay longest are spared."""

        def staying_power(other: Replica) -> float:
            return gives_way_at(other, replica.model) if other.state == "on" else -math.inf

        victims = list({other: None for each in replica.devices for other in self._on(each)})
        for other in sorted(victims, key=staying_power, reverse=True):
            rest = [each for each in victims if each is not other]
            room = min(self._room(device, without=rest) for device in replica.devices)
            if replica.share <= room + _ROUNDING:
                victims = rest
        return victims

    def _last_replicas_times(self, victims: list[Replica]) -> list[float]:
        """A model that would lose all its replicas at once still has its turn."""
        return [
            min(self._idle_from(model), *map(self._end_of_turn, model.running))
            for model in self._models
            if len(model.running) > 1 and all(each in victims for each in model.running)
        ]

    def _for_a_first_replica(self, other: Replica, _: Model) -> float:
        if sum(each.ready_at <= self._now for each in other.model.running if each is not other):
            return -math.inf
        return min(self._idle_from(other.model), self._end_of_turn(other))

    def _for_another_replica(self, other: Replica, model: Model) -> float:
        others_replicas = len(other.model.running)
        has_too_many = others_replicas > min(max(1, other.model.needed), len(model.running) + 1)
        turn = self._end_of_turn(other) if has_too_many else math.inf
        return min(self._idle_from(other.model), turn)

    def _idle_from(self, model: Model) -> float:
        """A pause that is shorter than its loading is no reason to unload it."""
        if model.needed:
            return math.inf
        return model.busy_at + max(_SHORTEST_IDLE, model.load_seconds)

    def _end_of_turn(self, replica: Replica) -> float:
        return replica.ready_at + max(self._min_turn, _TURN_IN_LOADS * replica.model.load_seconds)

    def _on(self, device: str) -> list[Replica]:
        replicas = (replica for model in self._models for replica in model.replicas)
        return [each for each in replicas if each.state != "off" and device in each.devices]

    def _room(self, device: str, without: Iterable[Replica] = ()) -> float:
        return 1 - sum(each.share for each in self._on(device) if each not in without)
