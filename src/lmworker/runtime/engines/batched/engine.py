"""The loop: schedule a step, run it, sample, and hand the tokens out."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from lmworker.errors import EngineError
from lmworker.runtime.engines.batched.runner import Runner
from lmworker.runtime.engines.batched.scheduler import Scheduler
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.engines.inbox import Inbox
from lmworker.runtime.engines.sampler import Row, sample
from lmworker.runtime.generation import Generation

log = logging.getLogger(__name__)


class BatchedEngine(Inbox):
    """Jobs join and leave at every step."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        capacity: int,
        context_length: int,
        features: dict[str, bool],
    ) -> None:
        super().__init__()
        self.capacity, self.context_length, self.features = capacity, context_length, features
        self.runner, self.scheduler = runner, scheduler
        self._generations: dict[Sequence, Generation] = {}
        # One page past the table's last is the canary's.
        self._canary = Sequence([0])
        self._canary.pages = [scheduler.table.free]
        runner.allocate(scheduler.table.free + 1)

    @property
    def saturated(self) -> bool:
        """Whether a job is waiting for pages."""
        return self.scheduler.short_of_pages

    @torch.inference_mode()
    def run(self, on_step: Callable[[], None]) -> None:
        """Step until stopped."""
        while not self.stopped:
            while generation := self._next(wait=not self._generations):
                plan = generation.plan
                sequence = Sequence(plan.prompt_ids + generation.token_ids, plan.cache_salt)
                self._generations[sequence] = generation
                self.scheduler.add(sequence)
            self._drop_finished()
            if spans := self.scheduler.schedule():
                self._step(spans)
                self._drop_finished()
            on_step()

    def _drop_finished(self) -> None:
        for sequence in [key for key, value in self._generations.items() if value.over]:
            del self._generations[sequence]
            self.scheduler.remove(sequence)

    def _step(self, spans: list[Span]) -> None:
        try:
            logits = self.runner.run(spans)
        except Exception as error:
            log.warning("A step of %d jobs failed", len(spans), exc_info=len(spans) == 1)
            fault = EngineError(f"the model failed on this job: {type(error).__name__}: {error}")
        else:
            self._deliver(spans, logits)
            return
        # The canary raises if the device is past use. If not, halving finds the job at fault,
        # and gets the rest through a shortage of memory.
        self.runner.run([Span(self._canary, 0, [0], 1)]).cpu()
        if len(spans) == 1:
            self._generations[spans[0].sequence].end(fault)
        else:
            self._step(spans[: len(spans) // 2])
            self._step(spans[len(spans) // 2 :])

    def _deliver(self, spans: list[Span], logits: torch.Tensor) -> None:
        for span in spans:
            self.scheduler.table.advance(span.sequence, span.end)
        ready = [span.sequence for span in spans if span.outputs]
        if not ready:
            return
        tokens = sample(logits, [self._row(sequence) for sequence in ready])
        for sequence, token in zip(ready, tokens, strict=True):
            generation = self._generations[sequence]
            if not generation.token_ids:
                generation.cached_tokens = sequence.cached or 0
            generation.add(token)
            if isinstance(token, int):
                sequence.ids.append(token)

    def _row(self, sequence: Sequence) -> Row:
        plan = self._generations[sequence].plan
        return Row(plan.sampling, np.array(sequence.ids), len(plan.prompt_ids))
