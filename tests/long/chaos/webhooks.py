"""The receiver of a run's webhooks, which refuses some first attempts."""

import random
from collections import defaultdict
from contextlib import suppress

from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.receiver import SECRET, Receiver
from tests.support.waiting import until

_PATIENCE = 120


class Announcements(Receiver):
    def __init__(self, seed):
        super().__init__(self._answer)
        self.expected = {}
        """The type of event that each job, response or batch should get."""
        self._rng = random.Random(seed)
        self._seen = defaultdict(set)
        self._accepted = set()
        self._forged = []

    def expect_for(self, case, ending):
        kind = "response" if case.sender == "responses" else "job"
        cut_short = "incomplete" if kind == "response" else "completed"
        outcomes = {
            "stop": "completed",
            "length": cut_short,
            "timeout": cut_short,
            "cancelled": "cancelled",
        }
        self.expected[case.id] = f"{kind}.{outcomes.get(ending, 'failed')}"

    def faults(self):
        """Each must arrive at least once, signed, and always with one id and the right type."""
        with suppress(AssertionError):
            until(lambda: self.expected.keys() <= self._accepted, _PATIENCE)
        found = [f"{subject}: a webhook has a wrong signature" for subject in self._forged]
        for subject in self.expected.keys() | self._seen.keys():
            types = [kind for _, kind in self._seen[subject]]
            if subject not in self._accepted or types != [self.expected.get(subject)]:
                found.append(
                    f"{subject}: expected {self.expected.get(subject)}, got {self._seen[subject]}"
                )
        return found

    def _answer(self, call):
        try:
            Webhook(SECRET).verify(call.body, call.headers)
        except WebhookVerificationError:
            self._forged.append(call.subject)
        is_first = not self._seen[call.subject]
        self._seen[call.subject].add((call.headers["webhook-id"], call.event["type"]))
        if is_first and self._rng.random() < 0.2:
            return 500
        self._accepted.add(call.subject)
        return 200
