"""One run: faults are dealt in shuffled rounds, for as long as there are jobs to send."""

import itertools
import logging
import os
import random
import threading
import time
from collections import Counter

from lmworker import Client
from tests.long.chaos import cases
from tests.long.chaos.audit import Audit
from tests.long.chaos.deployment import Deployment
from tests.long.chaos.load import PATIENCE, Load
from tests.long.chaos.storm import FAULTS, Storm
from tests.long.chaos.webhooks import Announcements
from tests.support.waiting import until

log = logging.getLogger(__name__)

_MOST_FAULTS_SHOWN = 100
_CALM_SHARE = 2 / 3
_MOST_ROUNDS = 6
"""Many faults stop all work, so a large run spaces them out."""


def run(folder, jobs, seed, faults=FAULTS, longest=5):
    """The report of one run. It has passed if `faults` is empty.

    `longest` is the most seconds that a fault is kept up.
    """
    began = time.monotonic()
    rng = random.Random(seed)
    disturbances, dealt, enough = [], Counter(), threading.Event()
    with Announcements(seed) as announcements, Deployment() as deployment:
        deployment.start(folder)
        deployment.await_workers()
        server = deployment.server_name
        operator = deployment.enter_context(Client(deployment.client_link.url))
        for tenant, limits in cases.LIMITS.items():
            operator.set_limits(tenant, **limits)
        # A few jobs are spread over the first round, and many go as fast as they can.
        gap = len(faults) * longest / jobs
        load = Load(deployment, disturbances, _cases(seed, jobs, enough), gap, announcements)
        audit = Audit(load.ended, disturbances, announcements)
        storm = Storm(rng, deployment, load, disturbances, longest)
        load.start()
        try:
            for name in _rounds(rng, faults):
                time.sleep(rng.uniform(0.1, 0.4) * longest)
                _await_sent(load, jobs * dealt.total() // (_MOST_ROUNDS * len(faults)))
                log.info("%s, after %d jobs", name, load.sent)
                storm.deal(name)
                dealt[name] += 1
                if rng.random() < _CALM_SHARE:
                    _await_recovery(load)
                for worker in deployment.replace_dead_workers():
                    audit.note(f"{worker.name} died unprovoked: {worker.log[-500:]}")
                audit.catch_up(deployment.primary.client)
                if load.sent >= jobs and len(dealt) == len(faults):
                    break
        except Exception as error:
            audit.faults.insert(0, f"the run stopped at {name}: {error!r}")
        enough.set()
        load.join(PATIENCE + 10)
        audit.catch_up(deployment.primary.client, wait=0)
        audit.balance(operator, load.web.batch_usage)
        for fault in load.web.faults + announcements.faults():
            audit.note(fault)
    if audit.counts["jobs"] < max(jobs, load.sent):
        audit.note(f"only {audit.counts['jobs']} jobs ended, of {load.sent} sent")
    stalls = [each for each in disturbances if each.name == "stall"]
    return {
        "server": server,
        "seed": seed,
        "seconds": round(time.monotonic() - began),
        **audit.counts,
        **load.web.counts,
        "webhooks": len(announcements.expected),
        "dealt": dict(dealt),
        "endings": dict(audit.endings),
        "refused_while_full": load.refusals,
        "most_unexplained_seconds": round(audit.most_unexplained_seconds, 1),
        "clients_stalled_seconds": round(sum(each.end - each.start for each in stalls), 1),
        # Far above the number of cores, a job that is late may only have waited for a core.
        "load_average": round(os.getloadavg()[1], 1),
        "fault_count": len(audit.faults),
        "faults": audit.faults[:_MOST_FAULTS_SHOWN],
    }


def _cases(seed, jobs, enough):
    rng = random.Random(seed)
    long_share = min(0.5, max(0.04, 500 / jobs))
    for number in itertools.count():
        if enough.is_set():
            return
        yield cases.ordinary(rng, number, long_share)


def _rounds(rng, faults):
    while True:
        yield from rng.sample(faults, len(faults))


def _await_sent(load, count):
    until(lambda: load.sent >= count, PATIENCE + 10, f"{count} jobs to be sent")


def _await_recovery(load):
    """Otherwise the next fault could free a job that is stuck, and be its excuse as well."""
    now = time.monotonic()
    until(lambda: not load.has_jobs_from_before(now), PATIENCE + 10, "the disturbed jobs to end")
