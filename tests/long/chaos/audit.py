"""Judges jobs some time after they end, and then deletes them, so that any number can run."""

import logging
import time
from collections import Counter, defaultdict
from contextlib import suppress

from tests.long.chaos.web import BATCH_TENANT, stream_faults
from tests.support.checker import Journal, faults, history_faults, keys_of, unexplained_seconds
from tests.support.waiting import until

log = logging.getLogger(__name__)

_WAIT_SECONDS = 15
"""A worker that wakes has this long to spoil a job that has ended, and be seen to."""
_PIPELINE = 200


class Audit:
    def __init__(self, ended, disturbances, announcements):
        self._announcements = announcements
        self._ended, self._disturbances = ended, disturbances
        self.faults = []
        self.counts = Counter(jobs=0, tokens=0, takeovers=0, responses=0)
        self.endings = Counter()
        self._used = defaultdict(Counter)
        """By tenant, according to the journals."""
        self.most_unexplained_seconds = 0

    def note(self, fault):
        log.error("%s", fault)
        self.faults.append(fault)

    def catch_up(self, redis, wait=_WAIT_SECONDS):
        ended_by = time.monotonic() - wait
        while cases := self._take(ended_by):
            job_ids = [case.id for case in cases]
            for case, journal in zip(cases, Journal.read_many(redis, job_ids), strict=True):
                self._judge(case, journal)
            redis.unlink(*(key for job_id in job_ids for key in keys_of(job_id)))

    def balance(self, client, batch_usage):
        """With every job judged, usage must agree with the journals, and no slot be held."""
        self._used[BATCH_TENANT] = batch_usage
        for tenant in {*self._used, *(each.name for each in client.tenants())}:
            counted = Counter(client.usage(tenant).model_dump(exclude={"rows"}))
            if +counted != +self._used[tenant]:
                self.note(
                    f"{tenant} is billed {counted}, and its journals have {self._used[tenant]}"
                )
        with suppress(AssertionError):
            until(lambda: not any(each.running + each.waiting for each in client.tenants()))
        for each in client.tenants():
            if each.running + each.waiting:
                self.note(f"every job has ended, and yet {each!r}")

    def _take(self, ended_by):
        cases = []
        while len(cases) < _PIPELINE and self._ended and self._ended[0].history.ended <= ended_by:
            cases.append(self._ended.popleft())
        return cases

    def _judge(self, case, journal):
        history = case.history
        near = [each for each in self._disturbances if each.touches(history)]
        found = faults(journal, case.expected) or history_faults(journal, history, near)
        if case.raised:
            found.append(f"its client raised {case.raised!r}")
        elif case.read != journal.events:
            found.append("its reader saw other events than the journal has")
        if case.streamed is not None:
            found += stream_faults(case.streamed, journal)
            self.counts["responses"] += 1
        if case.is_announced:
            self._announcements.expect_for(case, journal.ending)
        setting = f"sent by {case.sender}, under {dict(Counter(each.name for each in near))}"
        for fault in found:
            self.note(f"{case.id}: {fault} ({setting})")

        takeovers = journal.types.count("resume")
        self.counts.update(jobs=1, tokens=len(journal.token_ids), takeovers=takeovers)
        prompt = sum(event["prompt_tokens"] for event in journal.events if event["type"] == "start")
        used = {"prompt_tokens": prompt, "generation_tokens": len(journal.token_ids)}
        self._used[case.tenant].update(jobs=1, **used)
        self.endings[journal.ending] += 1
        seconds = unexplained_seconds(history, near)
        self.most_unexplained_seconds = max(self.most_unexplained_seconds, seconds)
