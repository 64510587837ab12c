"""How generations reach an engine's thread."""

import queue

from lmworker.runtime.generation import Generation


class Inbox:
    """The half of an engine that other threads call."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        self.stopped = False

    def submit(self, generation: Generation) -> None:
        """Start on a generation."""
        self._queue.put(generation)

    def stop(self) -> None:
        """Make `run` return after the step in progress."""
        self.stopped = True
        self._queue.put(None)

    def _next(self, wait: bool) -> Generation | None:
        return self._queue.get() if wait or not self._queue.empty() else None
