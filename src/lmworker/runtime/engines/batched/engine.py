"""The loop: schedule a step, run it, sample, and hand the tokens out."""

import logging
from collections.abc import Callable

import torch

from lmworker.errors import EngineError
from lmworker.runtime.engines.batched.runner import Runner
from lmworker.runtime.engines.batched.scheduler import Scheduler
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.engines.inbox import Inbox
from lmworker.runtime.engines.logprobs import odds_of
from lmworker.runtime.engines.penalties import rows_for
from lmworker.runtime.engines.sampler import Sampler
from lmworker.runtime.engines.speculation.speculator import Speculator
from lmworker.runtime.generation import Generation, Odds

log = logging.getLogger(__name__)


class BatchedEngine(Inbox):
    """Jobs join and leave at every step."""

    def __init__(
        self,
        runner: Runner,
        sample: Sampler,
        scheduler: Scheduler,
        speculator: Speculator | None,
        capacity: int,
        context_length: int,
        features: dict[str, bool],
    ) -> None:
        super().__init__()
        self.capacity, self.context_length, self.features = capacity, context_length, features
        self.runner, self.scheduler, self.speculator = runner, scheduler, speculator
        self._sample = sample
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
                if self.speculator:
                    spans = self.speculator.extend(spans, self._generations)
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
        self._check_device()
        # Halving finds the job at fault, and gets the rest through a shortage of memory.
        if len(spans) == 1:
            self._generations[spans[0].sequence].end(fault)
        else:
            self._step(spans[: len(spans) // 2])
            self._step(spans[len(spans) // 2 :])

    def _check_device(self) -> None:
        """Raise if the device is past use."""
        self.runner.run([Span(self._canary, 0, [0], 1)]).cpu()

    def _deliver(self, spans: list[Span], logits: torch.Tensor) -> None:
        rows, counts = [], []
        for span in spans:
            if span.outputs:
                job = self._generations[span.sequence]
                rows += rows_for(job.plan, span.sequence.ids, span.guesses, job.matcher)
                counts += [job.plan.logprobs] * span.outputs
        chosen = self._sample(logits, rows) if rows else []
        # A GPU reports a fault of the forward pass only once the sampler waits for it.
        if any(isinstance(token, EngineError) for token in chosen):
            self._check_device()
        tokens = zip(chosen, odds_of(logits, chosen, counts), strict=True)
        for span in spans:
            kept = self._accept(span, [next(tokens) for _ in range(span.outputs)])
            self.scheduler.table.advance(span.sequence, span.end - len(span.guesses) + kept)
            if self.speculator and span.guesses:
                self.speculator.learn(span, kept)

    def _accept(self, span: Span, tokens: list[tuple[int | EngineError, Odds | None]]) -> int:
        """Add tokens up to the first that was guessed wrong. Return how many guesses were right."""
        generation, guesses = self._generations[span.sequence], span.guesses
        if not generation.token_ids:
            generation.cached_tokens = span.sequence.cached or 0
        for kept, (token, odds) in enumerate(tokens):
            generation.add(token, odds)
            if isinstance(token, int):
                span.sequence.ids.append(token)
            if guesses[kept : kept + 1] != [token]:
                return kept
        return 0
