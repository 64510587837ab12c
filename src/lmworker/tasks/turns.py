"""Lets jobs run side by side, except one that is suspected of killing workers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_RECHECK_SECONDS = 0.1


class Turns:
    """A suspect waits for the running jobs to end, and the others wait only while it runs."""

    def __init__(self) -> None:
        self.suspects = 0
        """How many are waiting or running. The worker takes no new job while there is one."""
        self._running = 0
        self._alone = False
        self._changed = threading.Condition()

    @contextmanager
    def turn(self, alone: bool, give_up: Callable[[], bool]) -> Iterator[None]:
        """Wait until a job may run, or until it has no more reason to."""
        with self._changed:
            self.suspects += alone
            while (blocked := self._alone or (alone and self._running > 0)) and not give_up():
                self._changed.wait(_RECHECK_SECONDS)
            if not blocked:
                self._running, self._alone = self._running + 1, alone
        try:
            yield
        finally:
            with self._changed:
                self.suspects -= alone
                if not blocked:
                    self._running, self._alone = self._running - 1, False
                self._changed.notify_all()
