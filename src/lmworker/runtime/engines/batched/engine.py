"""The loop: schedule a step, run it, sample, and hand the tokens out."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from lmworker.errors import EngineError
from lmworker.runtime.engines.batched.runner import Runner
from lmworker.runtime.engines.batched.scheduler import Scheduler
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.engines.batched.supplies import Supplies
from lmworker.runtime.engines.inbox import Inbox
from lmworker.runtime.engines.logprobs import odds_of
from lmworker.runtime.engines.penalties import rows_for
from lmworker.runtime.engines.sampler import Sampler
from lmworker.runtime.engines.speculation.speculator import Speculator
from lmworker.runtime.generation import Generation, Odds

log = logging.getLogger(__name__)

_TOWER_SECONDS = 0.05
"""How long a picture may keep the running streams waiting, short of one product."""


class _Abandoned(Exception):
    """The picture's job has ended, or the engine is stopping."""


class BatchedEngine(Inbox):
    """Jobs join and leave at every step."""

    is_elastic = True

    def __init__(
        self,
        runner: Runner,
        sample: Sampler,
        scheduler: Scheduler,
        speculator: Speculator | None,
        capacity: int,
        context_length: int,
        features: dict[str, bool],
        supplies: Supplies,
    ) -> None:
        super().__init__()
        self.capacity, self.context_length, self.features = capacity, context_length, features
        self.runner, self.scheduler, self.speculator = runner, scheduler, speculator
        self._sample, self._supplies = sample, supplies
        self._generations: dict[Sequence, Generation] = {}
        # One page past the table's last is the canary's.
        self._canary = Sequence([0])
        self._canary.pages = [scheduler.table.free]
        runner.allocate(scheduler.table.free + 1)

    @property
    def saturated(self) -> bool:
        """Whether a job is waiting for pages."""
        return self.scheduler.short_of_pages

    @property
    def kv_usage(self) -> float:
        """Pages that only wait to be reused count as free."""
        return 1 - self.scheduler.table.free / self.scheduler.table.size

    @torch.inference_mode()
    def run(self, on_step: Callable[[], None]) -> None:
        """Step until stopped."""
        while not self.stopped:
            self._turn(on_step, wait=not self._generations)
            for sequence in self._paused():
                job = self._generations[sequence]
                if inset := self._supplies.wanted_picture(sequence, job):
                    with suppress(_Abandoned), self._blaming(job):
                        self._supplies.embed(sequence, job, inset, self._breather(job, on_step))
                    break  # turns have passed, so the list is out of date

    def _turn(self, on_step: Callable[[], None], wait: bool) -> None:
        while generation := self._next(wait):
            sequence, wait = self._supplies.sequence_for(generation), False
            self._generations[sequence] = generation
            self.scheduler.add(sequence)
        self._drop_finished()
        if spans := self.scheduler.schedule():
            if self.speculator:
                spans = self.speculator.extend(spans, self._generations)
            self._step(spans)
            self._drop_finished()
        for sequence in self._paused():
            with self._blaming(self._generations[sequence]):
                self._supplies.restore(sequence, self._generations[sequence])
        on_step()

    def _paused(self) -> list[Sequence]:
        return [each for each in self.scheduler.running if each.pauses and not each.ready]

    def _breather(self, job: Generation, on_step: Callable[[], None]) -> Callable[[], None]:
        """A tower can take seconds, so the other jobs have turns in the midst of its pass."""
        last = time.monotonic()

        def breathe() -> None:
            nonlocal last
            if time.monotonic() - last > _TOWER_SECONDS:
                self._turn(on_step, wait=False)
                last = time.monotonic()
            if job.over or self.stopped:
                raise _Abandoned

        return breathe

    @contextmanager
    def _blaming(self, job: Generation) -> Iterator[None]:
        """End a job whose own work fails, unless the device is at fault."""
        try:
            yield
        except _Abandoned:
            raise
        except Exception as error:
            log.warning("A job failed outside a step", exc_info=True)
            self._check_device()
            job.end(_fault(error))

    def _drop_finished(self) -> None:
        for sequence in [key for key, value in self._generations.items() if value.over]:
            job = self._generations.pop(sequence)
            if job.rows and job.token_ids:
                try:
                    job.rows.set_result(self._supplies.export(sequence, job))
                except (RuntimeError, MemoryError) as error:
                    job.rows.set_exception(_fault(error))
            self.scheduler.remove(sequence)

    def _step(self, spans: list[Span]) -> None:
        try:
            logits = self._supplies.run(spans)
        except Exception as error:
            log.warning("A step of %d jobs failed", len(spans), exc_info=len(spans) == 1)
            fault = _fault(error)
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


def _fault(error: Exception) -> EngineError:
    return EngineError(f"the model failed on this job: {type(error).__name__}: {error}")
