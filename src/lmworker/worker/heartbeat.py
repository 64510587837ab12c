"""Renews the messages that this worker holds, and requeues those of workers that have died."""

import logging
import threading
import time
from collections.abc import Sequence

from lmworker.errors import Unavailable
from lmworker.journal.link import Link
from lmworker.tasks.generate import GenerateTask
from lmworker.worker.lane import Lane

log = logging.getLogger(__name__)

_BEATS_PER_LEASE = 10


def beat(
    link: Link, lanes: Sequence[Lane], task: GenerateTask, lease: float, ended: threading.Event
) -> None:
    """Beat until `ended`. `link` must not retry, and the first lane has jobs.

    When Redis has been away, every lease has lapsed though no worker has died. So a beat
    requeues only what had lapsed by the beat before, and after a gap nothing for a whole lease.
    """
    redis_time, heard, wary_until = 0, time.monotonic(), 0.0
    away = False
    while not ended.is_set():
        if time.monotonic() - heard > lease / 2:
            wary_until = time.monotonic() + lease
        lapsed_by = redis_time if time.monotonic() > wary_until else 0
        try:
            for lane in lanes:
                redis_time = link.run(lane.queue.keep(lane.tags, lease, lapsed_by))
            if lanes[0].is_open:
                idle_seconds = 0 if task.writer.attempts else 2 * lease / _BEATS_PER_LEASE
                link.run(task.claims.attend(idle_seconds))
        except Unavailable as error:
            if not away:
                log.warning("%s", error.message)
            away = True
        else:
            if away:
                log.warning("Redis is back")
            away, heard = False, time.monotonic()
        ended.wait(lease / _BEATS_PER_LEASE)
    link.close()
