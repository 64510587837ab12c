"""A model that follows a script. One token is one byte."""

import json
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast
from weakref import WeakKeyDictionary

from lmworker.errors import Error
from lmworker.protocol.plan import Plan
from lmworker.protocol.requests import GenerateFields
from lmworker.protocol.results import Capabilities
from lmworker.runtime.encoders.encoding import Encoding
from lmworker.runtime.engines.inbox import Inbox
from lmworker.runtime.generation import Generation
from lmworker.runtime.model.info import ModelInfo
from lmworker.runtime.planner import Rendered
from lmworker.runtime.renderers.base import Conversation, ModelFiles, Prompt
from lmworker.runtime.renderers.table import TableRenderer
from lmworker.runtime.replies.formats import THINKING
from lmworker.runtime.runtime import Runtime
from lmworker.settings import Settings
from lmworker.testing import encoder

END = 256
_CONTEXT = 100_000
_Step = list[int] | Error | threading.Event


class ByteRenderer(TableRenderer):
    """Ids below 256 are bytes, 256 ends an answer, and any `markers` follow."""

    def __init__(self, markers: Sequence[str] = ()) -> None:
        controls = {text: END + at for at, text in enumerate(["<end>", *markers])}
        pieces = [*(bytes([byte]) for byte in range(END)), *map(str.encode, controls)]
        super().__init__(pieces, controls, {"eos": "<end>"})

    @classmethod
    def load(cls, files: ModelFiles, template: str | None) -> Self:
        """Make the renderer, which reads no file."""
        return cls()

    def render(self, conversation: Conversation) -> Prompt:
        """Write a conversation as in `[user]Hi[assistant]`."""
        text = "".join(f"[{m['role']}]{m['content']}" for m in conversation.messages)
        if conversation.add_generation_prompt:
            text += "[assistant]"
        text += conversation.primer
        return Prompt(text, self.encode_plain(text))

    def encode_plain(self, text: str) -> list[int]:
        """A text's ids, which are its bytes."""
        return list(text.encode())


@dataclass(frozen=True)
class ScriptedAnswer:
    """One answer. `gate`, if there is one, holds it up after `text`."""

    text: str
    reasoning: str | None = None
    tool_calls: Sequence[tuple[str, Mapping[str, Any]]] = ()
    error: Error | None = None
    gate: threading.Event | None = None
    rest: str = ""

    def steps(self, is_chat: bool) -> deque[_Step]:
        """The answer as engine steps, with one word in each."""
        steps = deque[_Step]()
        if self.reasoning and is_chat:
            steps += [[END + 1], *_words(self.reasoning), [END + 2]]
        steps += _words(self.text)
        if self.gate:
            steps.append(self.gate)
        steps += _words(self.rest)
        for name, arguments in self.tool_calls:
            call = json.dumps({"name": name, "arguments": arguments}).replace("</", r"<\/")
            steps.append(list(f"<tool_call>\n{call}\n</tool_call>".encode()))
        steps.append(self.error or [END])
        return steps


class ScriptedEngine(Inbox):
    """Takes one step of each running job's script at a time."""

    saturated = False
    is_elastic = True
    kv_usage = None

    def __init__(self, settings: Settings, step_seconds: float) -> None:
        super().__init__()
        self.capacity = settings.max_jobs or 64
        self.features = dict[str, bool]()
        self.context_length = settings.max_context or _CONTEXT
        self._seconds = step_seconds
        self.scripts = WeakKeyDictionary[Generation, deque[_Step]]()

    def submit(self, generation: Generation) -> None:
        """A job that was paused has some of its script's tokens already."""
        steps = self.scripts.get(generation)
        done = len(generation.token_ids)
        while done and steps:
            step = steps.popleft()
            if isinstance(step, list):
                if step[done:]:
                    steps.appendleft(step[done:])
                done -= min(done, len(step))
        super().submit(generation)

    def run(self, on_step: Callable[[], None]) -> None:
        """Step until stopped."""
        running: list[Generation] = []
        while not self.stopped:
            while generation := self._next(wait=not running):
                running.append(generation)
            time.sleep(self._seconds)
            for generation in running:
                self.advance(generation)
            running = [generation for generation in running if not generation.over]
            on_step()

    def advance(self, generation: Generation) -> None:
        """One step of one job."""
        steps = self.scripts[generation]
        alternatives = generation.plan.logprobs
        match step := steps.popleft() if steps else None:
            case None:  # it ignores the end token
                generation.end("length")
            case threading.Event():
                if not step.is_set():
                    steps.appendleft(step)
            case Error():
                generation.end(step)
            case list():
                for token in step:
                    logprobs = [(token, 0.0)]
                    if alternatives:  # a scripted token is its own only alternative
                        logprobs.append((token, 0.0))
                    generation.add(token, None if alternatives is None else logprobs)


class ScriptedRuntime(Runtime):
    """It checks a request as any worker does, and then answers as a script says.

    `choose_script` is called with a job's request at its first start, and `chosen_script` at each.
    """

    def __init__(
        self,
        settings: Settings,
        step_seconds: float,
        choose_script: Callable[[Any], None],
        chosen_script: Callable[[], ScriptedAnswer],
    ) -> None:
        self._engine = ScriptedEngine(settings, step_seconds)
        self._choose_script = choose_script
        self._chosen_script = chosen_script
        name = settings.model
        ends = frozenset([END])
        renderer = ByteRenderer(THINKING[0])
        renderer.places_images = True
        super().__init__(
            ModelInfo(name, name, "cpu", "float32", END + 3, ends),
            renderer,
            self._engine,
            settings=settings,
        )
        for field in ("images", "max_image_size", "reasoning_effort", "cache", "cache_trim_tokens"):
            del self._refused[field]
        del self._refused["adapter"]  # any name is accepted, and nothing is read

    def pictures(self, request: Mapping[str, Any]) -> list[Any]:
        """No pictures: a request's images are accepted, and never opened."""
        return []

    def plan(
        self, request: GenerateFields, parent: Rendered | None = None, pictures: Any = None
    ) -> Plan:
        """The usual 256 tokens would be only 256 bytes, so by default there is no limit."""
        plan = super().plan(cast(GenerateFields, {"max_tokens": None, **request}), parent, [])
        self._choose_script(request)
        return plan

    def encode(self, request: Mapping[str, Any]) -> Encoding:
        """Unlike any real model, this one has all three tasks."""
        return encoder.encode(self.model.name, request, self._engine.context_length)

    def capabilities(self) -> Capabilities:
        """What it serves."""
        own = super().capabilities()
        more = {"methods": [*own.methods, "embed", "rerank"], "dimensions": encoder.DIMENSIONS}
        return own.model_copy(update=more)

    def generation(self, plan: Plan, pictures: Any = ()) -> Generation:
        """A grammar must compile, but the script is not held to it."""
        generation = super().generation(plan)
        generation.matcher = None
        self._engine.scripts[generation] = self._chosen_script().steps(plan.reply is not None)
        return generation


def _words(text: str) -> list[list[int]]:
    return [list(word.encode()) for word in re.findall(r"\s*\S+|\s+", text)]
