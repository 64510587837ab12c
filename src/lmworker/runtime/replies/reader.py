"""Splits an answer, as it is written, into text, reasoning and tool calls."""

import re
import string
from collections.abc import Callable, Collection
from contextlib import suppress

from lmworker.answer import Answer
from lmworker.plan import ReplyShape
from lmworker.runtime.replies.calls import Unfinished, read_calls, tool_call
from lmworker.runtime.replies.formats import AFTER_THINKING, CALL_FORMATS, CallFormat
from lmworker.runtime.replies.scanner import Scanner, Waiting

_PYTHON_TAG = "<|python_tag|>"
_BARE_OPENERS = ('{"name"', '{"type"')
_FIRST_SURROGATE = 0xD800


class ReplyReader:
    """A marker that is a token counts only as that token, never as text that spells it.

    Such a token is fed in as a lone surrogate, which no decoded text can hold.
    """

    def __init__(self, shape: ReplyShape, hidden: Collection[int]) -> None:
        self._shape, self._input, self._read = shape, Scanner(), Answer()
        tokens = sorted(shape.tokens.items(), key=lambda item: -len(item[0]))
        self.signs = {token: chr(_FIRST_SURROGATE + at) for at, (_, token) in enumerate(tokens)}
        """What to feed in for each marker token."""
        self._spelled = {ord(self.signs[token]): text for text, token in tokens}
        self._shown = self._spelled | {ord(self.signs[t]): "" for t in self.signs if t in hidden}
        self._steps = self._channels() if shape.is_harmony else self._tagged()

    def add(self, text: str, is_last: bool = False) -> Answer:
        """What this text settles."""
        self._input.text += text
        self._input.ended = is_last
        next(self._steps, None)
        read, self._read = self._read, Answer()
        return read

    def _tagged(self) -> Waiting[None]:
        shape, source = self._shape, self._input
        if shape.thinking:
            opener, closer = map(self._marker, shape.thinking)
            if shape.is_thinking or (yield from source.starts([opener])):
                if not shape.is_thinking:
                    source.take(opener)
                yield from source.skip(string.whitespace)
                if (yield from source.until([closer], self._think, trim=True)):
                    source.take(closer)
                yield from source.skip("\n", len(AFTER_THINKING))
        if form := CALL_FORMATS.get(shape.calls or ""):
            openers = [form.opener] if form.opener else [_PYTHON_TAG, *_BARE_OPENERS]
            openers = list(map(self._marker, openers))
            while True:
                if form.opener and shape.calls_follow_text:
                    opener_found = yield from source.until(openers, self._say, trim=True)
                else:
                    opener_found = yield from source.starts(openers)
                if not opener_found:
                    break
                yield from self._block(form, opener_found)
        yield from source.until([], self._say)

    def _block(self, form: CallFormat, opener: str) -> Waiting[None]:
        """One block of calls. If it is malformed or cut off, it is text."""
        source, closers = self._input, [self._marker(form.closer)] * bool(form.closer)
        lead, pieces = source.take(opener), [opener] * (opener in _BARE_OPENERS)
        lead = lead.removesuffix("".join(pieces))
        while True:
            closer = yield from source.until(closers, pieces.append)
            body = "".join(pieces).translate(self._spelled)
            pieces.append(source.take(closer) if closer else "")
            if closers and not closer:
                break
            try:
                self._read.tool_calls += read_calls(body, form, self._shape)
            except ValueError as error:
                if closer and isinstance(error, Unfinished):
                    continue
                break
            yield from source.skip(string.whitespace)
            return
        self._say(lead + "".join(pieces))

    def _channels(self) -> Waiting[None]:
        """gpt-oss writes messages, each with a header that names its channel and any recipient."""
        source, opener = self._input, self._marker("<|message|>")
        closers = [self._marker(closer) for closer in ("<|end|>", "<|call|>", "<|return|>")]
        heads = [self._marker("<|channel|>"), self._marker("<|start|>"), "to="]
        is_primed = self._shape.is_primed
        while source.text or not source.ended:
            header, body = list[str](), list[str]()
            if not is_primed and (yield from source.starts(heads)):
                if not (yield from source.until([opener], header.append)):
                    # A header that is cut off holds none of the answer, unless it begins a call.
                    self._say("".join(header) if "to=" in "".join(header) else "")
                    return
                header.append(source.take(opener))
            is_primed, said = False, "".join(header).translate(self._spelled)
            recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", said)
            sink: Callable[[str], None] = self._think if "|>analysis" in said else self._say
            if closer := (yield from source.until(closers, body.append if recipient else sink)):
                source.take(closer)
            if recipient:
                self._call(recipient[1], "".join(header), "".join(body))

    def _call(self, name: str, header: str, body: str) -> None:
        with suppress(ValueError, RecursionError):
            self._read.tool_calls.append(tool_call(name, body, self._shape.tools))
            return
        self._say(header + body)

    def _marker(self, text: str) -> str:
        for sign, spelled in self._spelled.items():
            text = text.replace(spelled, chr(sign))
        return text

    def _say(self, text: str) -> None:
        self._read.text += text.translate(self._shown)

    def _think(self, text: str) -> None:
        self._read.reasoning += text.translate(self._shown)
