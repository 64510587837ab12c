"""Results and events in OpenAI's shapes."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lmworker.dialects.completions.request import CompletionRequest
from lmworker.dialects.errors import cancelled, describe
from lmworker.dialects.fields import Json
from lmworker.dialects.logprobs import Logprobs, logprobs_for
from lmworker.errors import Error
from lmworker.protocol.events import ChunkEvent, DoneEvent, ErrorEvent, Event, StartEvent
from lmworker.protocol.results import GenerateResult, TokenLogprobs


@dataclass
class _Progress:
    """What one choice's stream has had so far."""

    logprobs: Logprobs | None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    tool_calls: int = 0


class Replies:
    """The `Translation` of one request."""

    def __init__(self, request: CompletionRequest, job_id: str) -> None:
        self.model = request.model
        self.jobs = request.jobs
        self.streams = request.streams
        self.field_names: Mapping[str, str] = {}
        self._request = request
        name = f"chatcmpl-{job_id}" if request.is_chat else f"cmpl-{job_id}"
        self._head = {"id": name, "created": int(time.time()), "model": request.model}
        self._ends: dict[int, DoneEvent] = {}
        self._progress = [_Progress(logprobs_for(fields)) for fields in request.jobs]

    def whole(self, results: Sequence[GenerateResult]) -> Json:
        """The reply to a request that does not stream."""
        choices = [self._whole_choice(index, result) for index, result in enumerate(results)]
        kind = "chat.completion" if self._request.is_chat else "text_completion"
        usage = self._usage(dict(enumerate(results)))
        return {**self._head, "object": kind, "choices": choices, "usage": usage}

    def events(self, index: int, event: Event) -> list[Json]:
        """What an event of one choice adds to the stream. A failure is raised."""
        choice = self._streamed_choice(index, event)
        if choice is None:
            return []
        kind = "chat.completion.chunk" if self._request.is_chat else "text_completion"
        chunk: Json = {**self._head, "object": kind, "choices": [choice]}
        if self._request.reports_running_usage:
            progress = self._progress[index]
            chunk["usage"] = _counts(progress.prompt_tokens, progress.completion_tokens)
        elif self._request.reports_usage:
            chunk["usage"] = None
        if self._request.reports_usage and len(self._ends) == len(self.jobs):
            return [chunk, {**chunk, "choices": [], "usage": self._usage(self._ends)}]
        return [chunk]

    def broken_off(self, error: Error) -> Json:
        """The last event of a stream that cannot go on."""
        return describe(error)[1]

    def _whole_choice(self, index: int, result: GenerateResult) -> Json:
        choice: Json = {"index": index}
        if self._request.is_chat:
            empty = None if result.tool_calls else ""
            parts = self._message(index, result)
            choice["message"] = {"role": "assistant", "content": empty, **parts}
        else:
            choice["text"] = self._echo(index) + result.text
        choice["logprobs"] = None
        if logprobs := self._progress[index].logprobs:
            entries = logprobs.add(result) + logprobs.finish(result.finish_reason)
            choice["logprobs"] = self._shaped(logprobs, entries)
        choice["finish_reason"] = _reason(result)
        return choice

    def _streamed_choice(self, index: int, event: Event) -> Json | None:
        """None if the event adds nothing."""
        progress = self._progress[index]
        logprobs = progress.logprobs
        delta: Json = {}
        text = ""
        entries: list[TokenLogprobs] = []
        reason = None
        match event:
            case ErrorEvent():
                raise event.exception()
            case StartEvent():
                progress.prompt_tokens = event.prompt_tokens
                delta = {"role": "assistant", "content": ""}
                text = self._echo(index)
            case ChunkEvent():
                progress.completion_tokens += len(event.token_ids)
                delta = self._message(index, event)
                text = event.text
                entries = logprobs.add(event) if logprobs else []
            case DoneEvent():
                reason = _reason(event)
                self._ends[index] = event
                entries = logprobs.finish(event.finish_reason) if logprobs else []

        said = {"delta": delta} if self._request.is_chat else {"text": text}
        if not (any(said.values()) or entries or reason):
            return None
        shaped = self._shaped(logprobs, entries) if logprobs and entries else None
        return {"index": index, **said, "logprobs": shaped, "finish_reason": reason}

    def _message(self, index: int, answer: GenerateResult | ChunkEvent) -> Json:
        parts: Json = {"content": answer.text} if answer.text else {}
        if answer.reasoning:  # clients know it by one name or the other
            parts |= dict.fromkeys(("reasoning", "reasoning_content"), answer.reasoning)
        progress = self._progress[index]
        for call in answer.tool_calls or ():
            place = {"index": progress.tool_calls} if isinstance(answer, ChunkEvent) else {}
            parts.setdefault("tool_calls", []).append({**place, **call})
            progress.tool_calls += 1
        return parts

    def _shaped(self, logprobs: Logprobs, entries: Sequence[TokenLogprobs]) -> Json:
        if self._request.is_chat:
            return logprobs.for_chat(entries)
        return logprobs.for_completions(entries)

    def _echo(self, index: int) -> str:
        return self._request.jobs[index]["prompt"] if self._request.echoes else ""

    def _usage(self, ends: Mapping[int, GenerateResult | DoneEvent]) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [end for index, end in ends.items() if index % self._request.n == 0]
        read = sum(end.prompt_tokens for end in firsts)
        written = sum(end.generation_tokens for end in ends.values())
        cached = sum(end.cached_tokens for end in firsts)
        return {**_counts(read, written), "prompt_tokens_details": {"cached_tokens": cached}}


def _counts(read: int, written: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _reason(end: GenerateResult | DoneEvent) -> str:
    if end.finish_reason == "cancelled":
        raise cancelled()
    return "length" if end.finish_reason == "timeout" else end.finish_reason
