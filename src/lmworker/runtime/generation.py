"""One answer in the making: where the engine's tokens meet the journal's chunks."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from lmworker.errors import EngineError, Error, ModelChanged
from lmworker.plan import Plan
from lmworker.results import FinishReason
from lmworker.runtime.decoder import Decoder
from lmworker.runtime.renderers.base import Renderer
from lmworker.runtime.stops import StopFilter


class News(NamedTuple):
    """What an answer has gained since it was last asked."""

    text: str
    token_ids: list[int]
    cause: FinishReason | Error | None


class Generation:
    """The engine adds tokens, the journal takes news, and any thread may end it.

    Its state is a function of the plan and the tokens alone, which is why `replay` can
    rebuild it on another worker. Tokens become text as the news is taken, off the engine's
    thread, unless a stop string could end the answer.
    """

    def __init__(self, plan: Plan, renderer: Renderer) -> None:
        self.plan = plan
        self.token_ids: list[int] = []
        self.cached_tokens = 0
        self.over = False
        """The engine should drop it."""
        self.cause: FinishReason | Error | None = None
        self._hidden = renderer.special_ids if plan.skip_special_tokens else frozenset()
        shown = [token for token in plan.prompt_ids[-64:] if token not in self._hidden]
        self._decoder = Decoder(renderer.decode, shown)
        self._stops = StopFilter(plan.stop)
        self._text, self._taken = plan.primer, 0
        self._read, self._flushed = 0, False
        self._lock = threading.RLock()

    def replay(self, token_ids: Sequence[int], text: str) -> None:
        """Catch up with what another worker published."""
        for token in token_ids:
            self.add(token)
        self._catch_up()
        if not self._text.startswith(text):
            raise ModelChanged("this worker's tokenizer reads the published tokens as other text")
        self._text, self._taken = self._text[len(text) :], len(token_ids)
        if len(token_ids) >= self.plan.max_tokens:
            self.end("length")

    def add(self, token: int | Error) -> None:
        """Take the engine's next token, or the fault that came in its place."""
        with self._lock:
            if self.over:
                return
            if isinstance(token, Error):
                self.end(token)
                return
            self.token_ids.append(token)
            if self.plan.stop:
                self._catch_up()
            if token in self.plan.end_ids or self._stops.matched:
                self.end("stop")
            elif len(self.token_ids) >= self.plan.max_tokens:
                self.end("length")

    def end(self, cause: FinishReason | Error) -> None:
        """Finish with the text that is held back. The first cause stands."""
        with self._lock:
            if self.cause is None:
                self.over, self.cause = True, cause

    def halt(self) -> None:
        """Stop without finishing. Held text stays held, for the next worker to rebuild."""
        with self._lock:
            self.over = True

    def take(self) -> News:
        """The news since the last call."""
        with self._lock:
            self._catch_up()
            news = News(self._text, self.token_ids[self._taken :], self.cause)
            self._text, self._taken = "", len(self.token_ids)
            return news

    def _catch_up(self) -> None:
        try:
            for token in self.token_ids[self._read :]:
                if token not in self.plan.end_ids and token not in self._hidden:
                    self._text += self._stops.add(self._decoder.add(token))
                self._read += 1
            if isinstance(self.cause, str) and not self._flushed:
                self._flushed = True
                self._text += self._stops.add(self._decoder.flush()) + self._stops.flush()
        except Exception as error:
            del self.token_ids[self._read :]
            self.over, self.cause = True, EngineError(f"the answer cannot be decoded: {error}")
