"""The loop: schedule a step, run it, sample, and deliver the tokens.

With `Overlap`, the host stays one step ahead of the device:

    host     launch 2 | wait | deliver 1, sample 2, launch 3 | wait | deliver 2, sample 3 ...
    device   forward 1, sample 1 | forward 2 ................. sample 2 | forward 3 ...

Step 2's forward pass takes its ids from step 1's tokens on the device. Its sampling is queued only
once the host has those tokens, so penalties, grammars and seeds see the whole answer. A job that
ends in step 1, or has a draft token rejected there, has a span in step 2 whose result is dropped.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

from lmworker.errors import EngineError
from lmworker.protocol.plan import Sampling
from lmworker.runtime.engines.batched.job import BatchedJob
from lmworker.runtime.engines.batched.layout import PoolSize
from lmworker.runtime.engines.batched.prompt_inputs import PromptInputs
from lmworker.runtime.engines.batched.runner import Overlap, Runner
from lmworker.runtime.engines.batched.saved_prefixes import Export, restore_block
from lmworker.runtime.engines.batched.scheduler import Scheduler
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.engines.inbox import Inbox
from lmworker.runtime.engines.sampling.outputs import StepOutputs
from lmworker.runtime.engines.sampling.row import SamplingRow, sampling_rows
from lmworker.runtime.engines.sampling.sampler import Sampler
from lmworker.runtime.engines.speculation.speculator import Speculator
from lmworker.runtime.generation import Generation, LogprobPairs

log = logging.getLogger(__name__)

_MAX_TOWER_SECONDS = 0.05
"""How long the vision tower may hold up the other jobs, plus at most one linear layer."""
_UNUSED_ROW = SamplingRow(Sampling(temperature=0), (), 0)
"""Stands for a row of logits whose token is dropped."""


class _EmbeddingAbandoned(Exception):
    """Breaks off the vision tower's pass, as its job has ended or the engine is stopping."""


class _StepInFlight(NamedTuple):
    """A step whose tokens have not been delivered."""

    outputs: StepOutputs
    recipients: list[tuple[Span, Generation, int]]
    """Each span that gets tokens, with its generation and its first row in `outputs`."""


class BatchedEngine(Inbox):
    """Continuous batching: jobs join and leave at every step."""

    is_elastic = True

    def __init__(
        self,
        *,
        runner: Runner,
        sample: Sampler,
        scheduler: Scheduler,
        speculator: Speculator | None,
        prompt_inputs: PromptInputs,
        overlap: Overlap | None,
        capacity: int,
        context_length: int,
        features: dict[str, bool],
    ) -> None:
        super().__init__()
        self.capacity = capacity
        self.context_length = context_length
        self.features = features
        self.runner = runner
        self.scheduler = scheduler
        self.speculator = speculator
        self.overlap = overlap
        self._sample = sample
        self._prompt_inputs = prompt_inputs
        self._jobs: dict[Sequence, BatchedJob] = {}
        self._exporting_jobs = 0
        """How many of the jobs want their keys and values, for a named cache."""
        self._suspects: dict[Sequence, int] = {}
        """The sequences that run alone up to a position, as a step with them in it has failed."""
        self._in_flight: _StepInFlight | None = None
        # `_check_device` has pages of its own, past the table's last.
        pages, window_pages, states = scheduler.table.size
        self._health_check = Sequence([0])
        self._health_check.pages = [pages]
        self._health_check.window_pages = [window_pages]
        runner.allocate(PoolSize(pages + 1, window_pages + 1 if window_pages else 0, states))

    @property
    def saturated(self) -> bool:
        """Whether a job is waiting for pages."""
        return self.scheduler.short_of_pages

    @property
    def kv_usage(self) -> float:
        """The share of the fullest pool that is in use."""
        return self.scheduler.table.usage

    @torch.inference_mode()
    def run(self, on_step: Callable[[], None]) -> None:
        """Step until stopped."""
        while not self.stopped:
            is_idle = not self._jobs and self._in_flight is None
            self._step(on_step, wait=is_idle)
            self._embed_next_picture(on_step)

    def _step(self, on_step: Callable[[], None], wait: bool) -> None:
        """One round of the loop. With `wait`, it first sleeps until a job arrives."""
        self._accept_new_jobs(wait)
        overlaps = self._should_overlap()
        if not overlaps:
            self._deliver()  # what an earlier step, which did overlap, has left in flight
            self._drop_finished()

        spans = self.scheduler.schedule()
        if spans and self.speculator:
            if overlaps:
                spans = self.speculator.extend_ahead(spans, self._jobs)
            else:
                spans = self.speculator.extend(spans, self._jobs)
        together = self._run_suspects(spans) if self._suspects else spans
        if together:
            self._launch(together)
        if not together or not overlaps:
            self._deliver()

        if self._exporting_jobs:
            self._collect_exports(spans)
        self._drop_finished()
        self._restore_saved_prefixes()
        on_step()

    def _accept_new_jobs(self, wait: bool) -> None:
        while generation := self._next(wait):
            wait = False
            sequence = self._prompt_inputs.sequence_for(generation)
            if generation.over:  # it may have lost its adapter, and must cache nothing without it
                continue
            [row] = sampling_rows(generation.plan, sequence.ids)
            self._jobs[sequence] = BatchedJob(generation, row)
            if generation.kv_export:
                self._jobs[sequence].export = Export(self.runner, sequence)
                self._exporting_jobs += 1
            self.scheduler.add(sequence, generation.goes_first)

    def _should_overlap(self) -> bool:
        # A job can be preempted with its last token in flight, and would have no pages to export.
        if not self.overlap or self._exporting_jobs or self._suspects:
            return False
        return not (self.speculator and self.speculator.is_worth_waiting(self._jobs))

    def _launch(self, spans: list[Span]) -> None:
        """Launch a forward pass, deliver the step before it, and leave this one in flight."""
        try:
            logits = self._prompt_inputs.forward(spans)
        except Exception as error:
            log.warning("A step of %d jobs failed", len(spans), exc_info=len(spans) == 1)
            fault = _fault(error)
        else:
            self._deliver()
            self._start_sampling(spans, logits)
            return
        # This is outside the handler, whose traceback would hold on to the step's memory.
        self._deliver()
        self._check_device()
        self._retry_in_halves(spans, fault)

    def _retry_in_halves(self, spans: list[Span], fault: EngineError) -> None:
        """Halving finds the job at fault, and gets the rest through a shortage of memory."""
        remaining = []
        for span in spans:
            if _is_current(span, self._jobs[span.sequence].generation):
                remaining.append(_with_known_ids(span))
        if len(spans) == 1 and remaining:
            self._jobs[spans[0].sequence].generation.end(fault)
            return
        if self.scheduler.table.is_recurrent:
            # The layers that did run have overwritten their states, so no span can run again.
            for span in reversed(spans):
                self._suspects[span.sequence] = span.end
                self.scheduler.preempt(span.sequence)
            return
        middle = len(remaining) // 2
        for half in (remaining[:middle], remaining[middle:]):
            if half:
                self._launch(half)
                self._deliver()

    def _run_suspects(self, spans: list[Span]) -> list[Span]:
        """Give each suspect's span a forward pass of its own, and return the other spans."""
        others = [span for span in spans if span.sequence not in self._suspects]
        for span in spans:
            if span.sequence in self._suspects:
                if span.end >= self._suspects[span.sequence]:
                    del self._suspects[span.sequence]
                self._launch([span])
                self._deliver()
        return others

    def _start_sampling(self, spans: list[Span], logits: torch.Tensor) -> None:
        """Queue the sampling of `logits` [outputs, vocabulary], and note the spans as computed."""
        rows: list[SamplingRow] = []
        recipients = []
        table = self.scheduler.table
        for span in spans:
            sequence = span.sequence
            job = self._jobs[sequence]
            generation = job.generation
            if not _is_current(span, generation):
                rows += [_UNUSED_ROW] * span.outputs
                continue
            # Draft tokens count once they are accepted.
            table.advance(sequence, len(sequence.ids) if span.outputs else span.end)
            if table.is_recurrent and span.outputs <= 1:
                table.commit_state(sequence)
            if not span.outputs:  # a chunk in the middle of a prefill
                continue
            recipients.append((span, generation, len(rows)))
            matcher = generation.matcher
            if span.outputs == 1 and matcher is None:
                rows.append(job.sampling_row)
            else:
                rows += sampling_rows(generation.plan, sequence.ids, span.draft_tokens, matcher)
            sequence.pending = span.outputs
            sequence.pending_row = len(rows) - 1
        if not recipients:
            return

        start = self.overlap.start if self.overlap else None
        outputs = StepOutputs(logits, rows, self._sample, start)
        if self.overlap:
            self.overlap.feed(outputs.on_device())
        # A GPU reports a fault of the forward pass only once something waits for it.
        if outputs.has_errors:
            self._check_device()
        self._in_flight = _StepInFlight(outputs, recipients)

    def _deliver(self) -> None:
        """Wait for any step in flight, and add its tokens to their generations."""
        step = self._in_flight
        if step is None:
            return
        self._in_flight = None
        tokens, logprobs = step.outputs.result()
        for span, generation, row in step.recipients:
            sequence = span.sequence
            sequence.pending = 0
            if not generation.token_ids:
                generation.cached_tokens = sequence.cached_tokens or 0
            _append(generation, sequence, tokens[row], logprobs.get(row))
            if span.outputs == 1:
                continue
            # A draft token that equals the sampled one makes the next row's token valid too.
            accepted = 0
            for draft_token in span.draft_tokens:
                if draft_token != tokens[row]:
                    break
                accepted += 1
                row += 1
                _append(generation, sequence, tokens[row], logprobs.get(row))
            if sequence.pages:  # it has none if it was preempted or dropped meanwhile
                self._keep_accepted(span, accepted)
            if self.speculator:
                self.speculator.record_acceptance(span, accepted)

    def _keep_accepted(self, span: Span, accepted: int) -> None:
        sequence = span.sequence
        table = self.scheduler.table
        if not table.is_recurrent:
            table.advance(sequence, sequence.computed + accepted)
        elif accepted == len(span.draft_tokens):
            table.advance(sequence, span.end)
            table.commit_state(sequence)
        else:
            # A state cannot be cut back, so the next span starts again from the one before this.
            sequence.computed = span.start

    def _drop_finished(self) -> None:
        finished = [sequence for sequence, job in self._jobs.items() if job.generation.over]
        for sequence in finished:
            if self._jobs.pop(sequence).export:
                self._exporting_jobs -= 1
            self._suspects.pop(sequence, None)
            self.scheduler.remove(sequence)

    def _collect_exports(self, spans: list[Span]) -> None:
        for span in spans:
            job = self._jobs[span.sequence]
            generation = job.generation
            if not (job.export and generation.kv_export) or span.sequence.computed != span.end:
                continue
            try:
                job.export.collect_pages()
                job.export.collect_state()
                if span.outputs:
                    generation.kv_export.set_result(job.export.result())
            except (RuntimeError, MemoryError) as error:
                generation.kv_export.set_exception(_fault(error))
                generation.end(_fault(error))

    def _paused_sequences(self) -> list[Sequence]:
        """The running sequences that wait for a saved prefix or a picture."""
        return [
            sequence
            for sequence in self.scheduler.running
            if sequence.pauses and not sequence.pending and not sequence.runnable
        ]

    def _restore_saved_prefixes(self) -> None:
        for sequence in self._paused_sequences():
            job = self._jobs[sequence]
            with self._ending_on_failure(job.generation):
                restore_block(self.runner, self.scheduler, sequence, job.generation)
                if job.export:
                    job.export.collect_restored()

    def _embed_next_picture(self, on_step: Callable[[], None]) -> None:
        """Embed one picture at most, as the steps that run meanwhile change who is paused."""
        for sequence in self._paused_sequences():
            generation = self._jobs[sequence].generation
            picture = self._prompt_inputs.awaited_picture(sequence, generation)
            if picture is None:
                continue
            between_layers = self._interleave_steps(generation, on_step)
            with suppress(_EmbeddingAbandoned), self._ending_on_failure(generation):
                self._prompt_inputs.embed(sequence, generation, picture, between_layers)
            return

    def _interleave_steps(
        self, generation: Generation, on_step: Callable[[], None]
    ) -> Callable[[], None]:
        """A callback for the vision tower, which can take seconds, that steps the other jobs."""
        last_step = time.monotonic()

        def between_layers() -> None:
            nonlocal last_step
            if time.monotonic() - last_step > _MAX_TOWER_SECONDS:
                self._step(on_step, wait=False)
                last_step = time.monotonic()
            if generation.over or self.stopped:
                raise _EmbeddingAbandoned

        return between_layers

    @contextmanager
    def _ending_on_failure(self, generation: Generation) -> Iterator[None]:
        """End a job whose own work fails, unless the device is at fault."""
        try:
            yield
        except _EmbeddingAbandoned:
            raise
        except Exception as error:
            log.warning("A job failed outside a step", exc_info=True)
            self._check_device()
            generation.end(_fault(error))

    def _check_device(self) -> None:
        """Run one token, which raises if the device is past use. It overwrites the last logits."""
        self.runner.run([Span(self._health_check, 0, [0], 1)]).cpu()


def _is_current(span: Span, generation: Generation) -> bool:
    """False if the span's job has ended, or if the span follows a rejected draft token."""
    return span.start == span.sequence.computed and not generation.over


def _append(
    generation: Generation,
    sequence: Sequence,
    token: int | EngineError,
    logprobs: LogprobPairs | None,
) -> None:
    generation.add(token, logprobs)
    if isinstance(token, int):
        sequence.ids.append(token)


def _with_known_ids(span: Span) -> Span:
    """A span that was scheduled before its first id was known, now that the host has that id."""
    ids = [span.sequence.ids[span.start], *span.ids[1:]]
    return Span(span.sequence, span.start, ids, span.outputs)


def _fault(error: Exception) -> EngineError:
    return EngineError(f"the model failed on this job: {type(error).__name__}: {error}")
