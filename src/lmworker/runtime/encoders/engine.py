"""Packs the texts of all jobs into shared forward passes."""

import logging
import queue
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from lmworker.errors import EngineError, Error
from lmworker.runtime.encoders.encoding import Encoding, Text

log = logging.getLogger(__name__)

Forward = Callable[[Sequence[Text], Sequence[Mapping[str, Any]]], Sequence[str | float | Error]]
"""From some texts, and the request of each, to the output of each."""
_Step = list[tuple[Encoding, int]]


class EncoderEngine:
    """An `EngineLoop` for jobs that generate nothing.

    A **short** job fits in one step. Steps of short jobs alternate with steps of long ones, which
    take turns. So a query waits for one step at most, however much else there is to read.
    """

    is_elastic = True
    saturated = False
    kv_usage = None

    def __init__(
        self, forward: Forward, context_length: int, capacity: int, step_tokens: int
    ) -> None:
        self.context_length = context_length
        self.capacity = capacity
        self.features = {"batching": True}
        self.busy = False
        self._forward = forward
        self._step_tokens = step_tokens
        self._inbox: queue.SimpleQueue[Encoding | None] = queue.SimpleQueue()
        self._is_stopped = False
        self._short = deque[Encoding]()
        self._long = deque[Encoding]()

    def submit(self, generation: Any) -> NoReturn:
        """Its runtime refuses a `generate` job before that has a plan."""
        raise TypeError("an encoder cannot generate")

    def add(self, encoding: Encoding) -> None:
        """Start on a job. Any thread may call this."""
        self._inbox.put(encoding)

    def stop(self) -> None:
        """Make `run` return after the step in progress."""
        self._is_stopped = True
        self._inbox.put(None)

    def run(self, on_step: Callable[[], None]) -> None:
        """Work on this thread until `stop`."""
        while not self._is_stopped:
            for jobs in (self._short, self._long):
                self._admit()
                if step := self._next_step(jobs):
                    self._run_or_blame(step)
                    on_step()

    def _admit(self) -> None:
        """Take in the jobs that have come. With no work, wait for one."""
        while not self._is_stopped and not (self._inbox.empty() and (self._short or self._long)):
            self.busy = bool(self._short or self._long)
            encoding = self._inbox.get()
            self.busy = True
            if encoding is None:
                return
            if encoding.tokens <= self._step_tokens:
                self._short.append(encoding)
            else:
                self._long.appendleft(encoding)

    def _next_step(self, jobs: deque[Encoding]) -> _Step:
        step: _Step = []
        room = self._step_tokens
        while jobs and room > 0:
            job = jobs.popleft()
            while job.unread and room > 0 and not job.over:
                index = job.unread.pop()
                step.append((job, index))
                room -= len(job.texts[index].ids)
            if job.unread and not job.over:
                jobs.insert(0 if jobs is self._short else len(jobs), job)
        return step

    def _run_or_blame(self, step: _Step) -> None:
        """If a shared pass fails, each job runs by itself, and only the one at fault fails."""
        try:
            self._run(step)
        except Exception as error:
            jobs = list(dict.fromkeys(job for job, _ in step))
            if len(jobs) > 1:
                for job in jobs:
                    self._run_or_blame([each for each in step if each[0] is job])
                return
            log.exception("The model failed on a job")
            # This raises if the device is past use, and the job then goes to another worker.
            self._forward([Text([0])], [{}])
            jobs[0].fail(EngineError(f"the model failed: {type(error).__name__}: {error}"))

    def _run(self, step: _Step) -> None:
        texts = [job.texts[index] for job, index in step]
        outputs = self._forward(texts, [job.request for job, _ in step])
        for (job, index), output in zip(step, outputs, strict=True):
            if isinstance(output, Error):
                job.fail(output)
            else:
                job.give(index, output)
