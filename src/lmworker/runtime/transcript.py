"""An answer's tokens as text, reasoning and tool calls, with all that is held back."""

from lmworker.protocol.answer import Answer
from lmworker.protocol.plan import Plan
from lmworker.runtime.decoder import Decoder
from lmworker.runtime.renderers.base import Renderer
from lmworker.runtime.replies.reader import ReplyReader
from lmworker.runtime.stops import SpecialTokenStopFilter, StopFilter


class Transcript:
    """Tokens go through the decoder, then the reply's reader, then the stop strings' filter."""

    def __init__(self, plan: Plan, renderer: Renderer) -> None:
        self._ends = plan.end_ids
        self._hidden = renderer.special_ids if plan.skip_special_tokens else frozenset()
        shown = [token for token in plan.prompt_ids[-64:] if token not in self._hidden]
        self._decoder = Decoder(renderer.decode, shown)
        self._stops = StopFilter(plan.stop)
        if plan.stop_special_tokens:
            self._stops = SpecialTokenStopFilter(plan.stop, plan.stop_special_tokens)
        self._reader = None
        self._signs = self._stops.signs
        if plan.reply:
            self._reader = ReplyReader(plan.reply, self._hidden, self._stops.signs)
            self._signs = self._stops.signs | self._reader.signs
        self._space_can_stop = bool(plan.reply and plan.reply.space_can_stop)
        self.pending = Answer(text=plan.primer)
        """What is settled, and has not been taken by the generation yet."""
        self.has_calls = False
        self.reasoning_tokens = 0
        """Those between the markers. It is exact where the markers are tokens of their own."""

    @property
    def stop_string(self) -> str | None:
        """The one that has come, if any."""
        return self._stops.matched

    @property
    def is_stopped(self) -> bool:
        """Whether a stop string has come, or the one call that the answer may make."""
        return bool(self.stop_string or (self._reader and self._reader.is_finished))

    def add(self, tokens: list[int]) -> None:
        """Read the next tokens. Where one could stop the answer, give them one by one."""
        signs = self._signs
        shown: list[int] = []
        for token in tokens:
            if token in self._ends and token not in self._stops.signs:
                continue
            if token in signs:
                text = self._decoder.add_all(shown) + self._decoder.flush()
                self._read(text + signs[token], len(shown))
                shown = []
            elif token not in self._hidden:
                shown.append(token)
        if shown:
            self._read(self._decoder.add_all(shown), len(shown))

    def end(self) -> None:
        """Release what is held back."""
        self._read(self._decoder.flush(), 0, is_last=True)
        self.pending.text += self._stops.flush()

    def _read(self, text: str, token_count: int, is_last: bool = False) -> None:
        if self._reader is None:
            self.pending.text += self._stops.add(text)
        elif not self.is_stopped:
            was_in_reasoning = self._reader.is_in_reasoning
            read = self._reader.add(text, is_last)
            if was_in_reasoning or read.reasoning:
                self.reasoning_tokens += token_count
            read.text = self._stops.add(read.text)
            if self._space_can_stop and self._stops.would_match(self._reader.held_space):
                read.text += self._stops.add(self._reader.held_space)
            if read.tool_calls:
                self.has_calls = True
            self.pending.extend(read)
