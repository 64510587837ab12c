"""One answer as it is generated: the engine's tokens become the journal's chunks here."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lmworker.errors import EngineError, Error, ModelChanged
from lmworker.protocol.answer import Answer
from lmworker.protocol.plan import Plan
from lmworker.protocol.results import FinishReason
from lmworker.runtime.constraints.matcher import Matcher
from lmworker.runtime.logprob_entries import logprob_entry
from lmworker.runtime.renderers.base import Renderer
from lmworker.runtime.transcript import Transcript

if TYPE_CHECKING:
    from lmworker.runtime.caches.file import Prefix, SavedPrefix
    from lmworker.runtime.vision.pictures import Picture

LogprobPairs = list[tuple[int, float]]
"""Ids and their log-probabilities: the chosen token's, and then the likeliest tokens'."""


@dataclass
class Delta(Answer):
    """What an answer has gained since the last `take`, and why it has ended, if it has."""

    cause: FinishReason | Error | None = None


class Generation:
    """The engine calls `add`, the journal's writer calls `take`, and any thread may call `end`.

    Its state is a function of the plan and the tokens alone, which is why `replay` can rebuild it
    on another worker. Tokens are decoded to text in `take`, off the engine's thread, unless a stop
    string or a single tool call could end the answer.
    """

    def __init__(self, plan: Plan, renderer: Renderer, matcher: Matcher | None = None) -> None:
        self.plan = plan
        self.matcher = matcher
        """Follows the answer through its grammar, if it has one."""
        self.token_ids: list[int] = []
        """The answer so far, without the prompt."""
        self.cached_tokens = 0
        self.goes_first = False
        """Whether its prompt is read before those that the engine has already."""
        self.pictures: Sequence[Picture] = ()
        """The pixels for each of `plan.pictures`."""
        self.adapter: Any = None
        """`plan.adapter` as its engine has loaded it."""
        self.saved_prefix: SavedPrefix | None = None
        """The start of the prompt, from a named cache."""
        self.kv_export: Future[Prefix] | None = None
        """If the prompt's keys and values are wanted, where the engine leaves them."""
        self.over = False
        """Whether the engine should drop this generation, as it has ended or been halted."""
        self.cause: FinishReason | Error | None = None
        """Why the answer has ended, if it has."""
        self.on_urgent: Callable[[], None] = lambda: None
        """Called at the first token and at the end, which readers should get at once."""

        # A plan's fields are slow to read, and these are needed for every token.
        self._end_ids = plan.end_ids
        self._max_tokens = plan.max_tokens
        self._text_can_end_it = bool(plan.stop or (plan.reply and plan.reply.is_single_call))

        self._renderer = renderer
        self._transcript = Transcript(plan, renderer)
        self._untaken_logprobs: list[LogprobPairs] = []
        self._decoded_tokens = 0
        self._taken_tokens = 0
        self._is_flushed = False
        self._lock = threading.RLock()

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens that have been decoded are reasoning."""
        return self._transcript.reasoning_tokens

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the answer, if any."""
        return self._transcript.stop_string

    def replay(self, published: Answer) -> None:
        """Catch up with what another worker published, so that `take` gives only what is new.

        Raises `ModelChanged` if the published tokens decode to other text here.
        """
        for token in published.token_ids:
            self.add(token)
        self._decode_new_tokens()
        self._taken_tokens = len(published.token_ids)

        pending = self._transcript.pending
        same_text = pending.text.startswith(published.text)
        same_reasoning = pending.reasoning.startswith(published.reasoning)
        if not (same_text and same_reasoning):
            raise ModelChanged("this worker's tokenizer reads the published tokens as other text")
        pending.text = pending.text.removeprefix(published.text)
        pending.reasoning = pending.reasoning.removeprefix(published.reasoning)
        del pending.tool_calls[: len(published.tool_calls)]
        if len(published.token_ids) >= self.plan.max_tokens:
            self.end("length")

    def add(self, token: int | Error, logprobs: LogprobPairs | None = None) -> None:
        """Take the engine's next token, or the error that came instead."""
        with self._lock:
            if self.over:
                return
            if not isinstance(token, int):
                self.end(token)
                return
            try:
                is_complete = self.matcher is not None and self.matcher.add(token)
            except Error as error:
                self.end(error)
                return
            self.token_ids.append(token)
            if logprobs:
                self._untaken_logprobs.append(logprobs)
            if self._text_can_end_it:
                self._decode_new_tokens()
                is_complete = is_complete or self._transcript.is_stopped
            if is_complete or token in self._end_ids:
                self.end("stop")
            elif len(self.token_ids) >= self._max_tokens:
                self.end("length")
            elif len(self.token_ids) == 1:
                self.on_urgent()

    def end(self, cause: FinishReason | Error) -> None:
        """End the answer. A finish reason releases the text held back. The first cause stands."""
        with self._lock:
            if self.cause is None:
                self.over = True
                self.cause = cause
                self.on_urgent()

    def halt(self) -> None:
        """Stop without finishing. Held text stays held, for the next worker to rebuild."""
        with self._lock:
            self.over = True

    def take(self) -> Delta:
        """What the answer has gained since the last call."""
        with self._lock:
            self._decode_new_tokens()
            decoded = self._transcript.pending
            self._transcript.pending = Answer()
            ids = self.token_ids[self._taken_tokens :]
            self._taken_tokens = len(self.token_ids)
            logprobs = self._untaken_logprobs[: len(ids)]
            self._untaken_logprobs = []
            cause = self.cause
        entries = [logprob_entry(pairs, self.plan, self._renderer) for pairs in logprobs]
        return Delta(decoded.text, ids, decoded.reasoning, decoded.tool_calls, entries, cause)

    def _decode_new_tokens(self) -> None:
        try:
            if self._decoded_tokens < len(self.token_ids):
                self._transcript.add(self.token_ids[self._decoded_tokens :])
                self._decoded_tokens = len(self.token_ids)
            has_finished = isinstance(self.cause, str)
            if has_finished and not self._is_flushed:
                self._is_flushed = True
                self._transcript.end()
                if self.cause == "stop" and self._transcript.has_calls:
                    self.cause = "tool_calls"
        except Exception as error:
            del self.token_ids[self._decoded_tokens :]
            self.over = True
            self.cause = EngineError(f"the answer cannot be decoded: {error}")
