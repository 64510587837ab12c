"""A loaded model: requests become plans, and plans become generations."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from lmworker.errors import ContextLength, InvalidRequest, Unsupported
from lmworker.plan import Plan, Sampling
from lmworker.requests import (
    TEXT_TASKS,
    DetokenizeFields,
    GenerateFields,
    RenderFields,
    TokenizeFields,
)
from lmworker.results import Capabilities, DetokenizeResult, RenderResult, TokenizeResult
from lmworker.runtime.engines.base import Engine
from lmworker.runtime.renderers.base import Renderer

_DEFAULT_MAX_TOKENS = 256
_NOT_OFFERED = frozenset(
    {
        *("tools", "tool_choice", "reasoning_effort", "template_kwargs", "logprobs"),
        *("json_schema", "regex", "choices", "grammar"),
        *("images", "max_image_size", "cache", "cache_trim_tokens"),
    }
)


@dataclass(frozen=True)
class ModelFacts:
    """What there is to know of a model, short of running it."""

    name: str
    fingerprint: str
    """Equal on two workers only if one may finish the other's answers."""
    device: str
    dtype: str
    vocab_size: int
    end_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Runtime:
    """Serves validated requests. Any thread may call it."""

    model: ModelFacts
    renderer: Renderer
    engine: Engine

    def plan(self, request: GenerateFields, primed: str = "") -> Plan:
        """Settle all that a request leaves open. Its prompt ends with `primed` already."""
        _refuse_what_is_not_offered(request)
        prompt_ids = self._prompt_ids(request)
        room = self.engine.context_length - len(prompt_ids)
        if room < 1:
            raise self._too_long(request, f"{len(prompt_ids)} tokens")
        self._check_ids("logit_bias", map(int, request.get("logit_bias", ())))
        self._check_ids("stop_token_ids", request.get("stop_token_ids", ()))
        chosen = {name: value for name, value in request.items() if name in Sampling.model_fields}
        defaults = {"seed": secrets.randbelow(2**31), **self.model.sampling_defaults}
        end_ids = () if request.get("ignore_eos") else self.model.end_ids
        stop = request.get("stop", [])
        return Plan(
            model=self.model.name,
            prompt_ids=prompt_ids,
            sampling=Sampling.model_validate({**defaults, **chosen}),
            max_tokens=min(room, request.get("max_tokens", _DEFAULT_MAX_TOKENS) or room),
            end_ids=frozenset([*end_ids, *request.get("stop_token_ids", ())]),
            stop=[stop] if isinstance(stop, str) else stop,
            primer=primed + request.get("primer", ""),
            skip_special_tokens=request.get("skip_special_tokens", True),
            cache_salt=request.get("cache_salt", ""),
            metadata=request.get("metadata"),
        )

    def render(self, request: RenderFields) -> RenderResult:
        """The prompt for a conversation."""
        _refuse_what_is_not_offered(request)
        if request.get("primer") and request.get("add_generation_prompt") is False:
            raise InvalidRequest("primer: opens the answer, so add_generation_prompt must be true")
        return self.renderer.render(request)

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
        self._check_ids("token_ids", request["token_ids"])
        hidden = self.renderer.special_ids if request.get("skip_special_tokens") else ()
        shown = [token for token in request["token_ids"] if token not in hidden]
        return DetokenizeResult(text=self.renderer.decode(shown))

    def capabilities(self) -> Capabilities:
        """What this runtime serves."""
        return Capabilities(
            model=self.model.name,
            model_kind="lm",
            engine="torch",
            device=self.model.device,
            dtype=self.model.dtype,
            context_length=self.engine.context_length,
            vocab_size=self.model.vocab_size,
            capacity=self.engine.capacity,
            methods=["generate", *TEXT_TASKS],
            options=sorted(set(GenerateFields.__annotations__) - _NOT_OFFERED),
            special_tokens=self.renderer.special_tokens,
            features={"chat_template": self.renderer.has_template, **self.engine.features},
        )

    def _prompt_ids(self, request: GenerateFields) -> list[int]:
        # Tokenizing megabytes takes seconds, and their length alone can rule them out.
        characters = _characters(request)
        if characters > self.engine.context_length * self.renderer.longest_token:
            raise self._too_long(request, f"{characters} characters")
        prompt, primer = request.get("prompt"), request.get("primer", "")
        if prompt is None:
            ids = self.renderer.render(cast(RenderFields, request)).token_ids
        elif isinstance(prompt, str):
            ids = self.renderer.encode(prompt + primer, request.get("add_special_tokens", True))
        else:
            ids = prompt + self.renderer.encode_continuation(primer)
        if not ids:
            raise InvalidRequest(f"{_input_name(request)}: empty, so there is nothing to continue")
        self._check_ids(_input_name(request), ids)
        return ids

    def _check_ids(self, name: str, token_ids: Iterable[int]) -> None:
        size = self.model.vocab_size
        if (largest := max(token_ids, default=0)) >= size:
            raise InvalidRequest(
                f"{name}: token id {largest} is outside the vocabulary (0 to {size - 1})"
            )

    def _too_long(self, request: GenerateFields, size: str) -> ContextLength:
        return ContextLength(
            f"{_input_name(request)}: {size} leave no room for an answer in a context of "
            f"{self.engine.context_length} tokens"
        )


def _input_name(request: GenerateFields) -> str:
    return "prompt" if "prompt" in request else "messages"


def _characters(request: GenerateFields) -> int:
    texts: list[Any] = [request.get("prompt"), request.get("primer")]
    for message in request.get("messages", ()):
        content = message.get("content")
        texts += [part.get("text") for part in content] if isinstance(content, list) else [content]
    return sum(len(text) for text in texts if isinstance(text, str))


def _refuse_what_is_not_offered(request: Mapping[str, Any]) -> None:
    for name in sorted(_NOT_OFFERED.intersection(request)):
        if request[name] not in ([], {}) or name == "json_schema":
            raise Unsupported(f"{name}: this worker does not offer it; see capabilities.options")
