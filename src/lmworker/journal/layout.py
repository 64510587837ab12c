"""How a Celery app names the Redis lists of a queue, which depends on its transport options."""

import bisect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

DEFAULT_SEPARATOR = "\x06\x16"
PRIORITIES = range(10)

# kombu joins a routing key, a pattern and a queue with the app's separator. A direct exchange
# has no pattern, so the separator stands twice in a row.
_DIRECT_BINDING = re.compile(r"(.*?)([\W_]{1,8})\2(\w.*)", re.DOTALL)


@dataclass(frozen=True)
class Layout:
    """kombu's `sep` and `priority_steps`. The defaults are kombu's, and lmworker's own."""

    separator: str = DEFAULT_SEPARATOR
    steps: tuple[int, ...] = (0, 3, 6, 9)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """The layout that an app's `broker_transport_options` give."""
        separator = options.get("sep", cls.separator)
        steps = options.get("priority_steps") or cls.steps
        return cls(str(separator), tuple(int(step) for step in steps))

    def as_options(self) -> dict[str, Any]:
        """What `from_options` reads, as JSON values."""
        return {"sep": self.separator, "priority_steps": list(self.steps)}

    def list_for(self, queue: str, priority: int) -> str:
        """The list that holds a queue's messages of one priority."""
        step = self.steps[bisect.bisect(self.steps, priority) - 1]
        return f"{queue}{self.separator}{step}" if step else queue


def bindings_key(exchange: str) -> str:
    """The set in which kombu notes an exchange's queues. A queue's exchange has its name."""
    return f"_kombu.binding.{exchange}"


def split_binding(binding: str) -> tuple[str, str, str] | None:
    """The routing key, the separator and the queue of a direct exchange's binding."""
    if match := _DIRECT_BINDING.fullmatch(binding):
        return match[1], match[2], match[3]
    return None


def separators_in(bindings: Iterable[str], queue: str) -> set[str]:
    """The separators of the apps that have declared a queue, from its exchange's bindings."""
    name = re.escape(queue)
    matches = (re.fullmatch(rf"{name}(.+)\1{name}", each, re.DOTALL) for each in bindings)
    return {match[1] for match in matches if match}
