"""What the batched engine asks of whatever holds the weights and the KV pool."""

from typing import Protocol

import torch

from lmworker.runtime.engines.batched.sequence import Span


class Runner(Protocol):
    """Runs the model over a step's spans."""

    bytes_per_token: int
    """What one token's keys and values take in the pool."""

    def allocate(self, pages: int) -> None:
        """Replace the pool with one of this many pages."""

    def run(self, spans: list[Span]) -> torch.Tensor:
        """Store the spans' keys and values, and return their logits [outputs, vocabulary].

        The next call may overwrite them.
        """
