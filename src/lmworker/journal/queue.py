"""A Celery queue in Redis, consumed so that no crash can lose a message.

kombu pops a message and only then notes it as unacknowledged, so a worker that dies in
between, or that was frozen with a BRPOP pending, takes the message with it. Here one script
does both. The lists are kombu's own, so any Celery client can fill them.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from lmworker.journal.layout import (
    DEFAULT_SEPARATOR,
    PRIORITIES,
    Layout,
    bindings_key,
    separators_in,
)
from lmworker.journal.message import NEED_THE_ENGINE
from lmworker.journal.steps import Command, Op, Script, milliseconds

_LAYOUT = Layout()


@dataclass(frozen=True)
class Queue:
    """A queue's four priority lists, and the messages that workers have taken from them."""

    name: str

    @property
    def text_lane(self) -> "Queue":
        """The queue for the tasks that need no forward pass."""
        return Queue(f"{self.name}.text")

    def lane_for(self, task: str) -> "Queue":
        """Where one of our tasks belongs."""
        return self if task in NEED_THE_ENGINE else self.text_lane

    @property
    def lists(self) -> list[str]:
        """The lists, most urgent first."""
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
                source, target = f"{self.name}{separator}{step}", self.list_for(step)
                if source != target:
                    moves += [source, target, mark]
        yield Script("adopt", [self.name, *moves])

    def depth(self) -> Op[int]:
        """How many messages are waiting."""
        count = 0
        for name in self.lists:
            count += yield Command(["LLEN", name])
        return count

    def take(self, tag: str, lease: float) -> Op[tuple[int, str] | None]:
        """Redis's time and the next message, now held under `tag`; None if there is none."""
        reply = yield Script("take", [self.name, tag, milliseconds(lease), *self.lists])
        return (int(reply[0]), reply[1]) if reply else None

    def await_message(self, seconds: float) -> Op[None]:
        """Return once the first list has a message. Moving its end onto itself takes nothing."""
        yield Command(["BLMOVE", self.name, self.name, "RIGHT", "RIGHT", seconds])

    def keep(self, tags: Iterable[str], lease: float, lapsed_by: int) -> Op[int]:
        """Renew taken messages, requeue anyone's that lapsed by a time, and return Redis's time."""
        return int((yield Script("keep", [self.name, milliseconds(lease), lapsed_by, *tags])))

    def acknowledge(self, tag: str) -> Op[None]:
        """Delete a taken message."""
        yield Script("let_go", [self.name, tag, 0, ""])

    def put_off(self, tag: str, seconds: float) -> Op[None]:
        """Leave a taken message for a sweep to requeue."""
        yield Script("let_go", [self.name, tag, milliseconds(seconds), ""])

    def give_back(self, tag: str, to: "Queue") -> Op[None]:
        """Put a taken message at the front of a queue."""
        yield Script("let_go", [self.name, tag, 0, to.name])
