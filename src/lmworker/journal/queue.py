"""A Celery queue in Redis, consumed so that no crash can lose a message.

kombu pops a message and only then notes it as unacknowledged, so a worker that dies in
between, or that was frozen with a BRPOP pending, takes the message with it. Here one script
does both. The lists are kombu's own, so any Celery client can fill them.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lmworker.journal.layout import (
    DEFAULT_SEPARATOR,
    PRIORITIES,
    Layout,
    bindings_key,
    separators_in,
)
from lmworker.journal.losses import Losses
from lmworker.journal.scripts import script
from lmworker.protocol.requests import DEFAULT_TENANT
from lmworker.protocol.task_table import NEED_THE_ENGINE
from lmworker.transport.steps import Command, Op, Script, milliseconds

_LAYOUT = Layout()


Delay = Literal["full", "busy", "held_back", "offered"]
"""Why no message was taken. `full`: those that wait need room in Redis. `busy`: there is more to
look through, so ask again at once. `held_back`: their tenants are at their limits. `offered`: the
next job is left to another worker for a moment."""


class Terms(NamedTuple):
    """The terms on which a worker takes messages. `lua/take.lua` explains them."""

    lease: int
    most_bytes: int
    max_solo_losses: int
    retention: dict[str, int]
    affinity_wait: int = 0


class Slot(NamedTuple):
    """What a job was taken for, and at whose cost."""

    tenant: str = DEFAULT_TENANT
    priority_class: int = 0
    pauses: str | None = None
    """The tag of the job that must make way for it."""
    is_urgent: bool = False
    """It has passed other jobs, and its prompt should not wait for theirs."""
    is_overdue: bool = False
    """It has waited too long to go on, and so has passed every class."""


class Pausable(NamedTuple):
    """A running job that its worker could pause."""

    tag: str
    tenant: str
    priority_class: int
    is_urgent: bool
    has_had_a_turn: bool
    """It has generated enough to be worth what reading its context again may cost."""


@dataclass(frozen=True)
class Queue:
    """A queue's lists, and the messages that workers have taken from them."""

    name: str
    is_text: bool = False
    """Text tasks have only kombu's lists. Jobs also wait in their tenants' lanes."""

    @property
    def text_queue(self) -> "Queue":
        """The queue for the tasks that need no forward pass."""
        return Queue(f"{self.name}.text", is_text=True)

    def queue_for(self, task: str) -> "Queue":
        """Where one of our tasks belongs."""
        return self if task in NEED_THE_ENGINE else self.text_queue

    @property
    def lists(self) -> list[str]:
        """kombu's four lists, most urgent first."""
        return [self.list_for(priority) for priority in _LAYOUT.steps]

    def list_for(self, priority: int) -> str:
        """The list in which kombu keeps a priority."""
        return _LAYOUT.list_for(self.name, priority)

    def adopt(self, more_separators: Iterable[str] = ()) -> Op[None]:
        """Move here the messages that apps with their own `sep` or `priority_steps` have sent."""
        bindings = yield Command(["SMEMBERS", bindings_key(self.name)])
        separators = {DEFAULT_SEPARATOR, *more_separators, *separators_in(bindings, self.name)}
        sent_here = f'"routing_key": {json.dumps(self.name)}'
        moves = []
        for separator in separators:
            # No queue's name has the default separator, so such a list can only be ours.
            mark = "" if separator == DEFAULT_SEPARATOR else sent_here
            for step in PRIORITIES[1:]:
                source = f"{self.name}{separator}{step}"
                target = self.list_for(step)
                if source != target:
                    moves.append({"source": source, "target": target, "mark": mark})
        yield script("adopt", {"queue": self.name, "moves": moves})

    def depth(self) -> Op[int]:
        """How many messages are waiting."""
        return int((yield script("depth", {"queue": self.name})))

    def take(
        self,
        tag: str,
        terms: Terms,
        free_slots: int = 1,
        pausable: Sequence[Pausable] = (),
        lowest_class: int = PRIORITIES[-1],
    ) -> "Op[Taken | Delay | None]":
        """The next message, now held under `tag`.

        With no free slot, there is one only if a job of `pausable` should make way for it.
        """
        arguments = {
            "queue": self.name,
            "lists": self.lists,
            "is_text": self.is_text,
            "tag": tag,
            "free_slots": free_slots,
            "lowest_class": lowest_class,
            "pausable": [job._asdict() for job in pausable],
        }
        reply: list[Any] | Delay | None = yield script("take", arguments | terms._asdict())
        if not isinstance(reply, list):
            return reply
        now, text, losses_id, loss_values, reason, slot_text = reply
        losses = Losses.from_hash(losses_id, loss_values) if losses_id else None
        slot = json.loads(slot_text)
        slot["priority_class"] = int(slot.pop("class", 0))
        return Taken(self, tag, int(now), text, losses, reason, Slot(**slot))

    def await_message(self, seconds: float) -> Op[None]:
        """Return once the first list has a message. Moving its end onto itself takes nothing."""
        yield Command(["BLMOVE", self.name, self.name, "RIGHT", "RIGHT", seconds])


@dataclass(frozen=True, eq=False)
class Taken:
    """A message that a worker holds, and has not yet parsed.

    `was_cut_off` says that the worker has lost touch with Redis since it took the message. If it
    was taken for dead meanwhile, that then does not count against the message.
    """

    queue: Queue
    tag: str
    now: int
    """When it was taken, on Redis's clock."""
    text: str
    losses: Losses | None
    reason_not_to_run: Literal["", "too_large", "cancelled", "worker_lost", "refused"]
    """With a reason but the last, a large message comes with only the end of its body."""
    slot: Slot

    def acknowledge(self, *, was_cut_off: bool = False) -> Op[None]:
        """Delete the message."""
        yield self._script("let_go", was_cut_off=was_cut_off)

    def put_off(self, seconds: float, *, was_cut_off: bool = False) -> Op[None]:
        """Leave the message for a heartbeat to requeue after a while."""
        yield self._script("let_go", delay=milliseconds(seconds), was_cut_off=was_cut_off)

    def give_back(self, to: Queue, *, is_loss: bool = False, was_cut_off: bool = False) -> Op[None]:
        """Put the message at the front of a queue."""
        where = {"list": to.name, "has_lanes": not to.is_text}
        yield self._script("let_go", **where, is_loss=is_loss, was_cut_off=was_cut_off)

    def pause(self, seconds: float, *, was_cut_off: bool = False) -> Op[None]:
        """Put the message at the front of its lane. After `seconds`, it goes before all others."""
        yield self._script("let_go", pause=milliseconds(seconds), was_cut_off=was_cut_off)

    def note_trial(self, *, has_passed: bool) -> Op[None]:
        """Note that a message that has lost workers begins a trial, or has come through."""
        yield self._script("trial", has_passed=has_passed)

    def _script(self, name: str, **arguments: Any) -> Script:
        losses_id = self.losses.id if self.losses else None
        held = {"queue": self.queue.name, "tag": self.tag, "losses_id": losses_id}
        return script(name, held | arguments)
