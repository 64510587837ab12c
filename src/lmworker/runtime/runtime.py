"""A loaded model: requests become plans, and plans become generations."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, cast

from lmworker.errors import Unsupported
from lmworker.plan import Plan
from lmworker.requests import (
    CONSTRAINTS,
    TEXT_TASKS,
    DetokenizeFields,
    GenerateFields,
    RenderFields,
    TokenizeFields,
)
from lmworker.results import Capabilities, DetokenizeResult, RenderResult, TokenizeResult
from lmworker.runtime.chat.expectation import Expectations
from lmworker.runtime.chat.prompter import Prompter
from lmworker.runtime.chat.traits import Traits
from lmworker.runtime.constraints.matcher import Matcher
from lmworker.runtime.engines.base import Engine
from lmworker.runtime.facts import ModelFacts
from lmworker.runtime.generation import Generation
from lmworker.runtime.planner import Planner, Rendered
from lmworker.runtime.renderers.base import Renderer
from lmworker.runtime.renderers.none import NoRenderer, refusal

log = logging.getLogger(__name__)

_RESERVED = ("images", "max_image_size", "cache", "cache_trim_tokens")
_NEED_TEXT = ("messages", "primer", "stop", "tools", "tool_choice", "template_kwargs", *CONSTRAINTS)


class Runtime:
    """Serves validated requests. Any thread may call it."""

    def __init__(self, model: ModelFacts, renderer: Renderer, engine: Engine) -> None:
        self._has_text = not isinstance(renderer, NoRenderer)
        self._traits = Traits.of(renderer)
        self._prompter = Prompter(renderer, self._traits)
        self._expectations = Expectations(renderer, self._traits)
        ends = model.end_ids | renderer.end_ids | self._expectations.end_ids
        self.model = model = dataclasses.replace(model, end_ids=ends)
        self.renderer, self.engine = renderer, engine
        parts = renderer, self._prompter, self._expectations
        self._planner = Planner(model, engine.context_length, *parts)
        self._refused = dict.fromkeys(_RESERVED, "this worker does not offer it")
        if not self._prompter.effort_variable:
            self._refused["reasoning_effort"] = "this model's chat format has no such setting"
        self._grammar_tokenizer = self._load_grammar_tokenizer()
        if not self._has_text:
            self._refused |= dict.fromkeys(_NEED_TEXT, "this worker has no tokenizer")

    def plan(self, request: GenerateFields, parent: Rendered | None = None) -> Plan:
        """Settle all that a request leaves open. `parent` is the `render` that made its prompt."""
        self._check(request)
        if not self._has_text and isinstance(request.get("prompt"), str):
            raise refusal("prompt")
        for at, message in enumerate(request.get("messages", ())):
            parts = content if isinstance(content := message.get("content"), list) else []
            if other := [part["type"] for part in parts if part["type"] != "text"]:
                raise Unsupported(f"messages[{at}].content: this model reads no {other[0][:64]!a}")
        return self._planner.plan(request, parent)

    def generation(self, plan: Plan) -> Generation:
        """An answer with no token yet. This compiles any grammar, which can take a while."""
        if plan.grammar is None:
            return Generation(plan, self.renderer)
        if self._grammar_tokenizer is None:
            raise Unsupported(f"{plan.grammar.field}: {self._refused['grammar']}")
        matcher = Matcher(self._grammar_tokenizer, plan.grammar, plan.primer)
        return Generation(plan, self.renderer, matcher)

    def render(self, request: RenderFields) -> RenderResult:
        """The prompt for a conversation."""
        self._check(request)
        return self._prompter.render(request)

    def tokenize(self, request: TokenizeFields) -> TokenizeResult:
        """The ids of a text or a conversation."""
        if "text" in request:
            text = request["text"] + request.get("primer", "")
            ids = self.renderer.encode(text, request.get("add_special_tokens", True))
        else:
            fields = {"add_generation_prompt": bool(request.get("primer")), **request}
            ids = self.render(cast(RenderFields, fields)).token_ids
        return TokenizeResult(token_ids=ids, token_count=len(ids))

    def detokenize(self, request: DetokenizeFields) -> DetokenizeResult:
        """The text of some ids."""
        if not self._has_text:
            raise refusal("token_ids")
        self.model.check_ids("token_ids", request["token_ids"])
        hidden = self.renderer.special_ids if request.get("skip_special_tokens") else ()
        shown = [token for token in request["token_ids"] if token not in hidden]
        return DetokenizeResult(text=self.renderer.decode(shown))

    def capabilities(self) -> Capabilities:
        """What this runtime serves."""
        traits, has_text = self._traits, self._has_text
        call_format = self._expectations.call_format if has_text else None
        features = {
            "chat_template": self.renderer.has_template,
            "tools": call_format is not None,
            "native_tools": traits.reads_tools,
            "reasoning": traits.thinking is not None,
            "constrained_output": self._grammar_tokenizer is not None,
            "vision": False,
        }
        return Capabilities(
            model=self.model.name,
            model_kind="vlm" if self.renderer.places_images else "lm",
            engine="torch",
            renderer=self.model.renderer,
            device=self.model.device,
            dtype=self.model.dtype,
            context_length=self.engine.context_length,
            vocab_size=self.model.vocab_size,
            capacity=self.engine.capacity,
            methods=["generate", *(TEXT_TASKS if has_text else ["capabilities"])],
            options=sorted(GenerateFields.__annotations__.keys() - self._refused.keys()),
            special_tokens=self._expectations.special_tokens() if has_text else {},
            roles=traits.roles,
            tool_call_format=call_format,
            chat_restrictions=traits.restrictions if has_text else {},
            features=features | self.engine.features,
        )

    def _load_grammar_tokenizer(self) -> Any:
        """This takes a second with the GIL held, so it cannot wait for the first job."""
        try:
            if not (ends := sorted(n for n in self.model.end_ids if n < self.model.vocab_size)):
                raise Unsupported("it has no end token")
            return self.renderer.grammar_tokenizer(self.model.vocab_size, ends)
        except Unsupported as error:
            cause = f"this model's output cannot be constrained, as {error.message}"
            log.info(cause.capitalize())
            self._refused |= dict.fromkeys(CONSTRAINTS, cause)
            return None

    def _check(self, request: Mapping[str, Any]) -> None:
        for name in sorted(self._refused.keys() & request.keys()):
            if request[name] not in ([], {}, "") or name in CONSTRAINTS:
                raise Unsupported(f"{name}: {self._refused[name]}; see capabilities.options")
