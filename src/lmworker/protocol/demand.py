"""How many workers a queue needs."""

import math
from typing import NamedTuple

from lmworker.protocol.results import Reply


class Pace(Reply):
    """What one of a queue's workers takes on. Redis remembers it while none is up."""

    capacity: int = 16
    low_priority_capacity: int | None = None
    """An encoder's worker holds fewer jobs of priority 6 to 9."""
    target_wait: float = 30


class Demand(NamedTuple):
    """A queue's work, in all its tenants' lanes."""

    running: int
    waiting: int
    waiting_at_low_priority: int
    """Those of `waiting` that have priority 6 to 9."""
    has_other_work: bool
    """Something else needs a worker, such as a text task."""
    job_seconds: float | None
    """How long recent jobs have taken."""

    def workers_needed(self, pace: Pace) -> int:
        """Enough to hold the running jobs, and to start all the others within `target_wait`."""
        # A slot starts target_wait / job_seconds jobs in that time, and at least one.
        slots_for_each = 1.0
        if self.job_seconds is not None:
            slots_for_each = min(1.0, self.job_seconds / pace.target_wait)
        low = self.waiting_at_low_priority
        workers = (self.running + (self.waiting - low) * slots_for_each) / pace.capacity
        workers += low * slots_for_each / (pace.low_priority_capacity or pace.capacity)
        has_work = self.running or self.waiting or self.has_other_work
        return max(math.ceil(workers), 1 if has_work else 0)
