"""What a step costs, which decides whether a guess is worth its place in one."""

import time
from typing import NamedTuple, Self

from lmworker.runtime.engines.batched.pages import pages_for
from lmworker.runtime.engines.batched.runner import Runner
from lmworker.runtime.engines.batched.sequence import Sequence, Span

_MANY = 32
_TRIES = 3


class Cost(NamedTuple):
    """Seconds to read the weights, and seconds for each token in the step."""

    fixed: float
    per_token: float

    def __call__(self, tokens: int) -> float:
        """Seconds for a step."""
        return self.fixed + self.per_token * tokens

    @classmethod
    def of(cls, runner: Runner, sample_ids: list[int]) -> Self:
        """Time a short step and a long one. This replaces the runner's pool."""
        sequence = Sequence(sample_ids[:_MANY])
        sequence.pages = list(range(pages_for(_MANY)))
        runner.allocate(len(sequence.pages))

        def seconds(count: int) -> float:
            began = time.perf_counter()
            runner.run([Span(sequence, 0, sample_ids[:count], count)])[0, 0].item()
            return time.perf_counter() - began

        one, many = (min(seconds(count) for _ in range(_TRIES)) for count in (1, _MANY))
        per_token = min(one, max(many - one, one / 10) / (_MANY - 1))
        return cls(one - per_token, per_token)
