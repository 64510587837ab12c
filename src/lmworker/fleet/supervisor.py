"""Keeps processes running, and stops them in order."""

import logging
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from lmworker.host.processes import child

log = logging.getLogger(__name__)

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
_POLL_SECONDS = 0.05
_MOST_REFUSALS = 5
"""How many exits in a row with EX_CONFIG make us give up on a member that has run before.

Its settings worked once, so the cause may pass: its GPU's memory may not be free yet.
"""


@dataclass
class Member(ExitStack):
    """A child process that is started again whenever it exits."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    patience: float = 10
    """Seconds from SIGTERM to SIGKILL."""
    cpus: Sequence[int] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """For `child`."""
    is_needed: Callable[[], bool] = lambda: True
    process: "subprocess.Popen[bytes] | None" = field(default=None, init=False)
    has_given_up: bool = field(default=False, init=False)
    is_wanted: bool = field(default=True, init=False)
    has_crashed: bool = field(default=False, init=False)
    """Its process has ended by itself since it was last summoned."""
    _kill_at: float = field(default=math.inf, init=False)
    _refusals_left: int = field(default=1, init=False)
    _pause: float = field(default=0, init=False)
    _time: float = field(default=0, init=False)
    """When it started, or when it will."""

    def __post_init__(self) -> None:
        ExitStack.__init__(self)

    @property
    def is_running(self) -> bool:
        """Whether it has a live process."""
        return self.process is not None and self.process.poll() is None

    def summon(self) -> None:
        """Have it run, as it does at first."""
        if not self.is_wanted:
            self.is_wanted = True
            self.has_crashed = False

    def dismiss(self) -> None:
        """Ask its process to stop, and start none until `summon`."""
        self.is_wanted = False
        if self.process and self.is_running:
            self.process.terminate()
            self._kill_at = time.monotonic() + self.patience

    def tend(self) -> None:
        """Notice a death, or start a process if it is time for one."""
        if self.process and not self.is_running:
            self._note_exit(self.process.returncode)
        if self.process and time.monotonic() > self._kill_at:
            self.process.kill()
        if self.process or self.has_given_up or not self.is_wanted or time.monotonic() < self._time:
            return
        if not self.is_needed():
            self._time = time.monotonic() + _FIRST_PAUSE
            return
        started = child(self.command, self.patience, env=self.environment, **self.options)
        self.process = self.enter_context(started)
        self._time = time.monotonic()
        if self.cpus:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(self.process.pid, self.cpus)
        log.info("Started %s as process %d", self.name, self.process.pid)

    def _note_exit(self, code: int) -> None:
        self.close()
        if code == os.EX_CONFIG:
            self._refusals_left -= 1
        else:
            self._refusals_left = _MOST_REFUSALS
        self.process = None
        self._kill_at = math.inf
        if not self.is_wanted and code != os.EX_CONFIG:
            return
        self.has_crashed = True
        self.has_given_up = self._refusals_left == 0
        if self.has_given_up:
            log.error("%s has a wrong setting, as it says above, so it stays down", self.name)
            return
        was_steady = time.monotonic() - self._time > _LONGEST_PAUSE
        self._pause = _FIRST_PAUSE if was_steady else max(_FIRST_PAUSE, 2 * self._pause)
        self._pause = min(self._pause, _LONGEST_PAUSE)
        self._time = time.monotonic() + self._pause
        how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        log.warning("%s %s; it starts again in %g s", self.name, how, self._pause)


class Supervisor:
    """Keeps members running. The first signal drains the workers, and a second hurries them."""

    def __init__(self) -> None:
        self.signals = 0
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._note_signal)

    def run(
        self,
        workers: Sequence[Member],
        others: Sequence[Member],
        decide: Callable[[], None] = lambda: None,
    ) -> int:
        """Supervise until a signal, or until every worker has given up, and return the exit code.

        The workers are stopped, and `others` are left running. `decide` is called at each round.
        """
        while not self.signals and not all(each.has_given_up for each in workers):
            decide()
            for member in (*others, *workers):
                member.tend()
            time.sleep(_POLL_SECONDS)
        if not self.signals:
            return os.EX_CONFIG
        log.info("Draining the workers; a second signal hands their jobs over at once")
        signals_forwarded = 0
        deadline = time.monotonic() + max(each.patience for each in workers)
        while running := [each.process for each in workers if each.process and each.is_running]:
            is_late = time.monotonic() > deadline
            if is_late or signals_forwarded < self.signals:
                signals_forwarded += 1
                for process in running:
                    process.send_signal(signal.SIGKILL if is_late else signal.SIGTERM)
            time.sleep(_POLL_SECONDS)
        return os.EX_OK

    def _note_signal(self, *_: object) -> None:
        self.signals += 1
