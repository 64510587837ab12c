"""What a worker counts and times, for its reports."""

import bisect
import threading
from collections import Counter

from lmworker.reports import Histogram

COUNTERS = (
    *("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits"),
    "takeovers",
)
HISTOGRAMS = (
    *("request_queue_time_seconds", "time_to_first_token_seconds"),
    *("inter_token_latency_seconds", "e2e_request_latency_seconds"),
)
_BOUNDS = [
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560),
]


class Meter:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._counters = Counter(dict.fromkeys(COUNTERS, 0))
        self._buckets = {name: [0] * (len(_BOUNDS) + 1) for name in HISTOGRAMS}
        self._totals = dict.fromkeys(HISTOGRAMS, 0.0)
        self._lock = threading.Lock()

    def count(self, **more: int) -> None:
        """Add to some of `COUNTERS`."""
        with self._lock:
            self._counters.update(more)

    def time(self, name: str, milliseconds: float, times: int = 1) -> None:
        """Add a span to one of `HISTOGRAMS`, as so many equal parts."""
        seconds = max(0, milliseconds) / 1000
        with self._lock:
            self._buckets[name][bisect.bisect_left(_BOUNDS, seconds / times)] += times
            self._totals[name] += seconds

    def read(self) -> tuple[dict[str, int], dict[str, Histogram]]:
        """Everything since the worker started."""
        with self._lock:
            return dict(self._counters), {
                name: Histogram(bounds=_BOUNDS, counts=counts, total=self._totals[name])
                for name, counts in self._buckets.items()
            }
