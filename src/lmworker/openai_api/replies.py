"""Results and events in OpenAI's shapes."""

import itertools
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lmworker.errors import Error
from lmworker.events import ChunkEvent, DoneEvent, ErrorEvent, Event, StartEvent
from lmworker.openai_api.orders import Order
from lmworker.results import Alternative, GenerateResult

Json = dict[str, Any]


def cancelled() -> Error:
    """OpenAI has no finish reason for this, and any of its own would pass for a whole answer."""
    return Error.from_code("cancelled", "the job was cancelled")


class Replies:
    """Writes the reply to one order, whole or as a stream."""

    def __init__(self, order: Order, job_id: str) -> None:
        self._order = order
        name = f"chatcmpl-{job_id}" if order.is_chat else f"cmpl-{job_id}"
        self._head = {"id": name, "created": int(time.time()), "model": order.model}
        self._ends: dict[int, DoneEvent] = {}
        self._calls, self._offsets = Counter[int](), Counter[int]()

    @property
    def is_over(self) -> bool:
        """Whether every choice of the stream has ended."""
        return len(self._ends) == len(self._order.requests)

    def whole(self, results: Sequence[GenerateResult]) -> Json:
        """The reply to a request that does not stream."""
        choices = []
        for index, result in enumerate(results):
            if self._order.is_chat:
                parts = self._message(index, result)
                empty = None if result.tool_calls else ""
                said: Json = {"message": {"role": "assistant", "content": empty, **parts}}
            else:
                said = {"text": self._echo(index) + result.text}
            choices.append(self._choice(index, said, result, _reason(result)))
        kind = "chat.completion" if self._order.is_chat else "text_completion"
        usage = self._usage(dict(enumerate(results)))
        return {**self._head, "object": kind, "choices": choices, "usage": usage}

    def chunks(self, index: int, event: Event) -> list[Json]:
        """What an event of one choice adds to the stream. A failure is raised."""
        is_chat, delta, text, reason = self._order.is_chat, {}, "", None
        match event:
            case ErrorEvent():
                raise event.exception()
            case StartEvent():
                delta, text = {"role": "assistant", "content": ""}, self._echo(index)
            case ChunkEvent():
                delta, text = self._message(index, event), event.text
            case DoneEvent():
                self._ends[index], reason = event, _reason(event)
        chunk = event if isinstance(event, ChunkEvent) else None
        if not ((delta if is_chat else text) or reason or (chunk and chunk.logprobs)):
            return []
        choice = self._choice(index, {"delta": delta} if is_chat else {"text": text}, chunk, reason)
        head = {**self._head, "object": "chat.completion.chunk" if is_chat else "text_completion"}
        if not self._order.reports_usage:
            return [{**head, "choices": [choice]}]
        last = [{**head, "choices": [], "usage": self._usage(self._ends)}] if self.is_over else []
        return [{**head, "choices": [choice], "usage": None}, *last]

    def _message(self, index: int, answer: GenerateResult | ChunkEvent) -> Json:
        parts: Json = {"content": answer.text} if answer.text else {}
        if answer.reasoning:  # clients know it by one name or the other
            parts |= dict.fromkeys(("reasoning", "reasoning_content"), answer.reasoning)
        for call in answer.tool_calls or ():
            if self._calls[index] != self._order.most_calls:
                place = {"index": self._calls[index]} if isinstance(answer, ChunkEvent) else {}
                parts.setdefault("tool_calls", []).append({**place, **call})
                self._calls[index] += 1
        return parts

    def _choice(
        self, index: int, said: Json, answer: GenerateResult | ChunkEvent | None, reason: str | None
    ) -> Json:
        odds: Json | None = None
        if answer and (tokens := answer.logprobs) and self._order.is_chat:
            content = [
                {**_token(each), "top_logprobs": list(map(_token, each["top_logprobs"]))}
                for each in tokens
            ]
            odds = {"content": content, "refusal": None}
        elif answer and (tokens := answer.logprobs):
            lengths = (len(each["token"]) for each in tokens)
            *offsets, end = itertools.accumulate(lengths, initial=self._offsets[index])
            self._offsets[index] = end
            odds = {
                "tokens": [each["token"] for each in tokens],
                "token_logprobs": [each["logprob"] for each in tokens],
                "top_logprobs": [
                    {other["token"]: other["logprob"] for other in (*each["top_logprobs"], each)}
                    for each in tokens
                ],
                "text_offset": offsets,
            }
        return {"index": index, **said, "logprobs": odds, "finish_reason": reason}

    def _echo(self, index: int) -> str:
        return self._order.requests[index]["prompt"] if self._order.echoes else ""

    def _usage(self, ends: Mapping[int, GenerateResult | DoneEvent]) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [end for index, end in ends.items() if index % self._order.n == 0]
        read = sum(end.prompt_tokens for end in firsts)
        written = sum(end.generation_tokens for end in ends.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(end.cached_tokens for end in firsts)},
        }


def _reason(end: GenerateResult | DoneEvent) -> str:
    if end.finish_reason == "cancelled":
        raise cancelled()
    return "length" if end.finish_reason == "timeout" else end.finish_reason


def _token(each: Alternative) -> Json:
    """A token that is part of a character has no text from which its bytes would follow."""
    known = None if "\ufffd" in each["token"] else list(each["token"].encode())
    return {"token": each["token"], "logprob": each["logprob"], "bytes": known}
