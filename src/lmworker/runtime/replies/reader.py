"""Splits an answer, as it is written, into text, reasoning and tool calls."""

import re
import string
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from lmworker.protocol.answer import Answer
from lmworker.protocol.plan import ReplyShape
from lmworker.protocol.results import ToolCall
from lmworker.runtime.replies import harmony
from lmworker.runtime.replies.calls import read_calls, read_first_call, tool_call
from lmworker.runtime.replies.formats import (
    CALL_FORMATS,
    GEMMA_THINKING,
    CallFormat,
    Pair,
    gap_after,
)
from lmworker.runtime.replies.scanner import Scanner, Waiting
from lmworker.runtime.replies.values import Unfinished

_PYTHON_TAG = "<|python_tag|>"
_BARE_OPENERS = ('{"name"', '{"type"')
_FIRST_SURROGATE = 0xD800
_NO_SIGNS: Mapping[int, str] = {}
_ENDS_A_CALL = re.compile("[}>]")
"""In every format, a call's last character is one of these."""


class ReplyReader:
    """A marker that is a token counts only as that token, never as text that spells it.

    Such a token is fed in as a lone surrogate, which no decoded text can hold.
    """

    def __init__(
        self, shape: ReplyShape, hidden: Collection[int], stop_signs: Mapping[int, str] = _NO_SIGNS
    ) -> None:
        """`stop_signs` are the stop filter's. They stay in the text, and leave everything else."""
        self._shape = shape
        self._input = Scanner()
        self._read = Answer()
        tokens = sorted(shape.tokens.items(), key=lambda item: -len(item[0]))
        self.signs = {token: chr(_FIRST_SURROGATE + at) for at, (_, token) in enumerate(tokens)}
        """What to feed in for each marker token."""
        self._spelled = {ord(self.signs[token]): text for text, token in tokens}
        shown = self._spelled | {ord(self.signs[t]): "" for t in self.signs if t in hidden}
        erased = {ord(sign): "" for sign in stop_signs.values()}
        self._in_calls = self._spelled | erased
        self._form = CALL_FORMATS.get(shape.calls or "")
        if self._form and self._form.quote in shape.tokens:
            # It stays a sign, so that a string can hold the quote's spelling.
            self._form = self._form._replace(quote=self._marker(self._form.quote))
            del self._in_calls[ord(self._form.quote)]
        self._in_reasoning = shown | erased
        self._in_text = shown | {
            ord(self.signs[token]): sign
            for token, sign in stop_signs.items()
            if token in self.signs
        }
        self._erased = erased
        self.is_in_reasoning = False
        self.is_finished = False
        """The answer has the one call that it may make, and nothing more is read."""
        self._steps = self._channels() if shape.is_harmony else self._tagged()

    def add(self, text: str, is_last: bool = False) -> Answer:
        """What this text settles."""
        self._input.text += text
        self._input.ended = is_last
        if not self.is_finished:
            next(self._steps, None)
        read = self._read
        self._read = Answer()
        return read

    @property
    def held_space(self) -> str:
        """White space that is text unless a marker follows it."""
        if self.is_in_reasoning or self.is_finished:
            return ""
        held = self._input.text
        return held.removesuffix(held.lstrip())

    def _tagged(self) -> Waiting[None]:
        shape = self._shape
        source = self._input
        form = self._form
        thought = self._marker(shape.thinking[0]) if shape.thinking else ""
        if shape.thinking and (shape.is_thinking or (yield from source.starts([thought]))):
            if not shape.is_thinking:
                source.take(thought)
            yield from self._reasoning(shape.thinking)
        openers = [thought] if shape.thinking == GEMMA_THINKING else []
        has_bare_calls = form is not None and not form.opener
        if form:
            spellings = [_PYTHON_TAG, *_BARE_OPENERS] if has_bare_calls else [form.opener]
            openers += map(self._marker, spellings)
        while openers and not self.is_finished:
            if shape.calls_follow_text and not has_bare_calls:
                opener = yield from source.until(openers, self._say, trim=True)
            else:
                opener = yield from source.starts(openers)
            if shape.thinking and opener == thought:
                self._say(source.take(thought).removesuffix(thought))
                yield from self._reasoning(shape.thinking)
            elif form and opener:
                yield from self._block(form, opener)
            else:
                break
        if not self.is_finished:
            yield from source.until([], self._say)

    def _reasoning(self, thinking: Pair) -> Waiting[None]:
        """From after the marker that opens it."""
        source = self._input
        closer = self._marker(thinking[1])
        form = self._form if self._shape.calls_end_thinking else None
        markers = [closer, self._marker(form.opener)] if form else [closer]
        yield from source.skip(string.whitespace)
        self.is_in_reasoning = True
        while marker := (yield from source.until(markers, self._think, trim=True)):
            if form is None or marker == closer:
                source.take(closer)
                break
            yield from self._calls_in_reasoning(form, closer)
        self.is_in_reasoning = False
        yield from source.skip("\n", len(gap_after(thinking)))

    def _calls_in_reasoning(self, form: CallFormat, end_of_reasoning: str) -> Waiting[None]:
        """They are calls if the answer ends with them. Otherwise the model was drafting them."""
        source = self._input
        opener = self._marker(form.opener)
        closer = self._marker(form.closer)
        held = ""
        calls: list[ToolCall] = []
        with suppress(ValueError):
            while (yield from source.starts([opener])):
                held += source.take(opener)
                pieces = list[str]()
                found = yield from source.until([closer, end_of_reasoning], pieces.append)
                body = "".join(pieces)
                held += body
                if found != closer:
                    raise Unfinished
                held += source.take(closer)
                calls += read_calls(body.translate(self._in_calls), form, self._shape)
            if not source.text.strip():  # or `starts` would still be waiting
                source.text = ""
                self._make(calls)
                return
        drafted = held.rstrip()
        source.text = held.removeprefix(drafted) + source.text  # it may come before a marker
        self._think(drafted)

    def _block(self, form: CallFormat, opener: str) -> Waiting[None]:
        """One block of calls. If it is malformed or cut off, it is text."""
        source = self._input
        closers = [self._marker(form.closer)] if form.closer else []
        lead = source.take(opener)
        pieces = [opener] if opener in _BARE_OPENERS else []
        lead = lead.removesuffix("".join(pieces))
        while True:
            reading = source.until(closers, pieces.append)
            if self._shape.is_single_call and not form.closes_each_call:
                reading = self._until_first_call(reading, pieces, form)
            closer = yield from reading
            if self.is_finished:
                return
            body = "".join(pieces).translate(self._in_calls)
            pieces.append(source.take(closer) if closer else "")
            if closers and not closer:
                break
            try:
                self._make(read_calls(body, form, self._shape))
            except ValueError as error:
                if closer and isinstance(error, Unfinished):
                    continue
                break
            yield from source.skip(string.whitespace)
            return
        self._say(lead + "".join(pieces))

    def _until_first_call(
        self, reading: Waiting[str | None], pieces: list[str], form: CallFormat
    ) -> Waiting[str | None]:
        """Go on `reading` a block into `pieces`, but only until its first call is whole."""
        seen = 0
        while True:
            try:
                next(reading)
            except StopIteration as end:
                closer: str | None = end.value
                return closer
            added = "".join(pieces[seen:]).translate(self._in_calls)
            seen = len(pieces)
            if _ENDS_A_CALL.search(added):
                body = "".join(pieces).translate(self._in_calls)
                if call := read_first_call(body, form, self._shape):
                    self._make([call])
                    return None
            yield

    def _channels(self) -> Waiting[None]:
        """gpt-oss writes messages, each with a header that names its channel and any recipient."""
        source = self._input
        opener = self._marker("<|message|>")
        closers = [self._marker(closer) for closer in (harmony.MESSAGE_END, *harmony.ANSWER_ENDS)]
        heads = [self._marker("<|channel|>"), self._marker("<|start|>"), "to="]
        is_primed = self._shape.is_primed
        written_to: set[Callable[[str], None]] = set()
        while not self.is_finished and (source.text or not source.ended):
            header = list[str]()
            body = list[str]()
            if not is_primed and (yield from source.starts(heads)):
                if not (yield from source.until([opener], header.append)):
                    # A header that is cut off holds none of the answer, unless it begins a call.
                    self._say("".join(header) if "to=" in "".join(header) else "")
                    return
                header.append(source.take(opener))
            is_primed = False
            is_reasoning, recipient = harmony.read_header("".join(header).translate(self._in_calls))
            sink: Callable[[str], None] = self._think if is_reasoning else self._say
            if recipient:
                sink = body.append
            elif header and sink in written_to:
                sink(self._shape.message_gap)
            written_to.add(sink)
            if closer := (yield from source.until(closers, sink)):
                source.take(closer)
            if recipient:
                self._call(recipient, "".join(header), "".join(body))

    def _call(self, name: str, header: str, body: str) -> None:
        with suppress(ValueError, RecursionError):
            arguments = body.translate(self._in_calls)
            self._make([tool_call(name, arguments, self._shape.tools)])
            return
        self._say(header + body)

    def _make(self, calls: list[ToolCall]) -> None:
        self.is_finished = self._shape.is_single_call
        self._read.tool_calls += calls[:1] if self.is_finished else calls

    def _marker(self, text: str) -> str:
        for sign, spelled in self._spelled.items():
            text = text.replace(spelled, chr(sign))
        return text

    def _say(self, text: str) -> None:
        self._read.text += text.translate(self._in_text)

    def _think(self, text: str) -> None:
        self._read.reasoning += text.translate(self._in_reasoning)
