"""A step's sampled tokens and their logprobs, which may still be on the device."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from lmworker.errors import EngineError
from lmworker.runtime.devices import upload
from lmworker.runtime.engines.download import Download
from lmworker.runtime.engines.logprobs import Logprobs
from lmworker.runtime.engines.row import Row
from lmworker.runtime.engines.sampler import NO_TOKEN, Sampler
from lmworker.runtime.generation import Odds

log = logging.getLogger(__name__)

Start = Callable[[Tensor, Sequence[Row]], Tensor]
"""A `Sampler` that only queues its work, and leaves the tokens on the device. -1 is no token."""


class Outputs:
    """A token for each row of `logits`, or the fault of that row alone.

    The logits are of no further use once this is made.
    """

    def __init__(
        self, logits: Tensor, rows: Sequence[Row], sample: Sampler, start: Start | None = None
    ) -> None:
        self._errors: dict[int, EngineError] = {}
        tokens = _try_to_start(start, logits, rows) if start else None
        self.tokens = self._sample_now(sample, logits, rows) if tokens is None else tokens
        """On the device."""
        self._download = Download(self.tokens)
        self._logprobs = Logprobs(logits, self.tokens, rows)
        self._errors = self._logprobs.errors | self._errors

    @property
    def has_errors(self) -> bool:
        """Whether a row is known to have failed, which may be the fault of the device."""
        return bool(self._errors)

    def result(self) -> tuple[list[int | EngineError], dict[int, Odds]]:
        """The tokens, and the odds by row. This waits for the device."""
        tokens = [t if t >= 0 else EngineError(NO_TOKEN) for t in self._download.result()]
        for row, error in self._errors.items():
            tokens[row] = error
        return tokens, self._logprobs.result()

    def _sample_now(self, sample: Sampler, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        tokens = np.full(len(rows), -1, np.int32)
        for row, token in enumerate(sample(logits, rows)):
            if isinstance(token, EngineError):
                self._errors[row] = token
            else:
                tokens[row] = token
        return upload(tokens, logits.device)


def _try_to_start(start: Start, logits: Tensor, rows: Sequence[Row]) -> Tensor | None:
    try:
        return start(logits, rows)
    except Exception:
        log.debug("Sampling failed as a batch, so it is tried row by row", exc_info=True)
        return None
