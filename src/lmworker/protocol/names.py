"""Model names, which callers ask for and operators point at queues."""

import hashlib
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from lmworker.errors import InvalidRequest, Unavailable
from lmworker.protocol.results import Reply

LOTS = 10_000


class NoWorkers(Unavailable):
    """No worker is up and no name is known, so nothing says which queue serves a model."""


class Route(Reply):
    """Where a name's jobs go. `lua/names.lua` reads it too."""

    v: int = 1
    queue: str
    canary: str | None = None
    canary_lots: int = 0
    """Of `LOTS`. A job whose lot is below this goes to the canary."""
    previous: "Route | None" = None
    """What a rollback restores."""

    @property
    def shares(self) -> dict[str, float]:
        """Each queue's share of the jobs."""
        if self.canary is None:
            return {self.queue: 1.0}
        return {self.queue: (LOTS - self.canary_lots) / LOTS, self.canary: self.canary_lots / LOTS}

    @property
    def after_a_rollback(self) -> str | None:
        """The queue that a rollback gives all the jobs to."""
        if self.canary:
            return self.queue
        return self.previous.queue if self.previous else None

    def queue_for(self, lot: int) -> str:
        """The queue for one job."""
        return self.canary if self.canary and lot < self.canary_lots else self.queue


class Target(NamedTuple):
    """What a request's `model` stands for."""

    queue: str
    name: str | None = None
    """If it is set, the job follows this name, and `queue` is only for a name that is removed."""
    adapter: str | None = None

    def with_adapter(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """A job's fields, with the adapter that `model` has named, if any."""
        if self.adapter is None:
            return dict(fields)
        if fields.get("adapter") not in (None, self.adapter):
            raise InvalidRequest("differs from the one that model names", field="adapter")
        return {**fields, "adapter": self.adapter}


def lot_of(job_id: str) -> int:
    """A job's place in any split. It follows from the id, so a second send goes the same way."""
    return int.from_bytes(hashlib.blake2b(job_id.encode(), digest_size=4).digest()) % LOTS


def checked_model(model: Any) -> str:
    """A request's `model`, or raise."""
    if not isinstance(model, str):
        raise InvalidRequest("should be a string", field="model")
    return model


def split_model(model: str, known: Container[str]) -> tuple[str, str | None] | None:
    """`NAME` or `NAME:ADAPTER` as its two parts, if the name is known. A name may have colons."""
    if model in known:
        return model, None
    name, _, adapter = model.rpartition(":")
    return (name, adapter) if name in known and adapter else None
