"""A loaded model: requests become plans, and plans become generations."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, cast

from lmworker.errors import ModelChanged, Unsupported
from lmworker.protocol.images import PART_TYPES, for_a_chain, gather
from lmworker.protocol.plan import PictureRange, Plan
from lmworker.protocol.requests import (
    CONSTRAINTS,
    DEFAULT_TENANT,
    CachePrefillFields,
    DetokenizeFields,
    GenerateFields,
    RenderFields,
    TokenizeFields,
)
from lmworker.protocol.results import (
    CachePrefillResult,
    Capabilities,
    DetokenizeResult,
    RenderResult,
    TokenizeResult,
)
from lmworker.protocol.task_table import TEXT_TASKS
from lmworker.runtime.chat.expectation import Expectations
from lmworker.runtime.chat.prompter import Prompter
from lmworker.runtime.chat.traits import Traits
from lmworker.runtime.constraints.cost import CompileLimits
from lmworker.runtime.constraints.matcher import Matcher
from lmworker.runtime.encoders.encoding import Encoding
from lmworker.runtime.engines.base import EngineLoop
from lmworker.runtime.generation import Generation
from lmworker.runtime.model.info import ModelInfo
from lmworker.runtime.planner import BAN, Planner, Rendered
from lmworker.runtime.renderers.base import Renderer
from lmworker.runtime.renderers.none import NoRenderer, refusal
from lmworker.settings import Settings

if TYPE_CHECKING:
    from lmworker.runtime.adapters.store import AdapterStore
    from lmworker.runtime.caches.file import Prefix
    from lmworker.runtime.caches.folder import PromptCaches
    from lmworker.runtime.vision.pictures import Picture
    from lmworker.runtime.vision.placeholders import Placeholders

log = logging.getLogger(__name__)

_NO_CACHES = "this worker's engine cannot save or restore a prompt cache"
_AS_A_JOB = {"base": "cache", "trim_to_tokens": "cache_trim_tokens"}
_NEED_TEXT = ("messages", "primer", "stop", "tools", "tool_choice", "template_kwargs", *CONSTRAINTS)


class Runtime:
    """Serves validated requests. Any thread may call it."""

    adapters: "AdapterStore | None" = None
    low_priority_slots: int | None = None
    """How many jobs of priority 6 to 9 to hold at most, if its jobs cannot be paused."""

    def __init__(
        self,
        model: ModelInfo,
        renderer: Renderer,
        engine: EngineLoop,
        vision: "Placeholders | None" = None,
        caches: "PromptCaches | None" = None,
        settings: Settings | None = None,
        adapters: "AdapterStore | None" = None,
    ) -> None:
        self.adapters = adapters
        self._vision = vision
        self._caches = caches
        self._has_text = not isinstance(renderer, NoRenderer)
        self._traits = Traits.of(renderer)
        self._prompter = Prompter(renderer, self._traits)
        self._expectations = Expectations(renderer, self._traits)
        ends = self._expectations.end_ids(model.end_ids | renderer.end_ids)
        model = dataclasses.replace(model, end_ids=ends)
        self.model = model
        self.renderer = renderer
        self.engine = engine
        settings = settings or Settings()
        limits = CompileLimits.of(settings)
        self._planner = Planner(
            model, engine.context_length, renderer, self._prompter, self._expectations, limits
        )
        self._refused = dict.fromkeys(model.lacks, f"the engine {model.engine} lacks it")
        if "cache_salt" in model.lacks and settings.prefix_cache:
            self._refused["tenant"] = (
                f"the engine {model.engine} would share cached prefixes between tenants, "
                "unless its worker has --no-prefix-cache"
            )
        if vision is None:
            self._refused |= dict.fromkeys(
                ("images", "max_image_size"), "this worker reads no images"
            )
        if adapters is None:
            self._refused["adapter"] = "this worker has no adapter_dir"
        if caches is None:
            self._refused |= dict.fromkeys(_AS_A_JOB.values(), _NO_CACHES)
        if not self._prompter.takes_effort:
            self._refused["reasoning_effort"] = "this model's chat format has no such setting"
        self._grammar_tokenizer = self._load_grammar_tokenizer()
        if not self._has_text:
            self._refused |= dict.fromkeys(_NEED_TEXT, "this worker has no tokenizer")

    def pictures(self, request: Mapping[str, Any]) -> list["Picture"]:
        """A request's images, decoded."""
        self._check(request)
        for at, message in enumerate(request.get("messages", ())):
            content = message.get("content")
            if not isinstance(content, list):
                continue
            for part in content:
                kind = part["type"]
                if kind != "text" and not (self._vision and kind in PART_TYPES):
                    raise Unsupported(
                        f"this model reads no {kind[:64]!a}", field=f"messages[{at}].content"
                    )
        return self._vision.decode(gather(request)[1]) if self._vision else []

    def plan(
        self,
        request: GenerateFields,
        parent: Rendered | None = None,
        pictures: Sequence["Picture"] | None = None,
    ) -> Plan:
        """Settle all that a request leaves open. `parent` is the `render` that made its prompt."""
        pictures = self.pictures(request) if pictures is None else pictures
        if not self._has_text and isinstance(request.get("prompt"), str):
            raise refusal("prompt")
        if pictures and "messages" in request:
            request = cast(GenerateFields, {**request, "messages": gather(request)[0]})
        if pictures and self._vision and not self.engine.features.get("batching"):
            # After a takeover, generate() would take one in the answer for a part of a picture.
            bans: dict[Any, float] = dict.fromkeys(self._vision.reserved, BAN)
            request = {**request, "logit_bias": {**request.get("logit_bias", {}), **bans}}
        plan = self._planner.plan(
            request, parent, functools.partial(self._insert_pictures, pictures)
        )
        if self.adapters and "adapter" in request:
            tenant = request.get("tenant", DEFAULT_TENANT)
            return plan.with_adapter(self.adapters.version(request["adapter"], tenant))
        return plan

    def load_adapter(
        self, generation: Generation, is_stopping: Callable[[], bool], has_begun: bool = False
    ) -> None:
        """Give a generation any adapter that it needs, which may mean waiting for room."""
        if generation.plan.adapter is None or generation.over:
            return
        if self.adapters is None:
            raise ModelChanged("the worker that took the job over has no adapter_dir")
        self.adapters.attach(generation, is_stopping, has_begun)

    def generation(self, plan: Plan, pictures: Sequence["Picture"] = ()) -> Generation:
        """An answer with no token yet. This compiles any grammar, which can take a while."""
        matcher = None
        if plan.grammar:
            if self._grammar_tokenizer is None:
                raise Unsupported(self._refused["grammar"], field=plan.grammar.field)
            matcher = Matcher(self._grammar_tokenizer, plan.grammar, plan.primer)
        generation = Generation(plan, self.renderer, matcher)
        generation.pictures = pictures
        if plan.cache and self._caches:
            # The last id always runs, because its logits are needed.
            wanted = plan.marked_ids()[:-1][: plan.cache_tokens]
            generation.saved_prefix = self._caches.open(plan.cache, plan.cache_salt, wanted)
        return generation

    def prefill(self, request: CachePrefillFields) -> tuple[Generation, Future["Prefix"]]:
        """A job that only reads a prefix, and where its keys and values will be."""
        if self._caches is None:
            raise Unsupported(_NO_CACHES, field="cache_prefill")
        fields = {_AS_A_JOB.get(name, name): value for name, value in request.items()}
        if "messages" in request:
            fields.setdefault("add_generation_prompt", bool(request.get("primer")))
        if request.get("tools"):  # no call is read, so none needs a format or a grammar
            fields["tool_choice"] = "none"
        job = cast(GenerateFields, {**fields, "max_tokens": 1})
        pictures = self.pictures(job)
        plan = self.plan(job, None, pictures)
        self._caches.check_room("prompt" if "prompt" in job else "messages", len(plan.prompt_ids))
        generation = self.generation(plan, pictures)
        generation.kv_export = Future()
        return generation, generation.kv_export

    def save(self, name: str, plan: Plan, prefix: "Prefix") -> CachePrefillResult:
        """Keep what a `prefill` has read."""
        assert self._caches
        self._caches.save(name, plan.cache_salt, plan.marked_ids(), prefix)
        return CachePrefillResult(name=name, token_count=len(plan.prompt_ids))

    def encode(self, request: Mapping[str, Any]) -> Encoding:
        """Start on an `embed` or a `rerank` job."""
        task = "rerank" if "documents" in request else "embed"
        if self.model.engine != "torch":
            raise Unsupported(f"the engine {self.model.engine} cannot {task}")
        raise Unsupported(f"{self.model.name} generates text, and cannot {task}")

    def render(self, request: RenderFields) -> RenderResult:
        """The prompt for a conversation."""
        self._check(request)
        pictures = self.pictures(request) if self._vision else []
        if not pictures:
            return self._prompter.render(request)
        shown = self._prompter.render(
            cast(RenderFields, {**request, "messages": gather(request)[0]})
        )
        ids, _ = self._insert_pictures(pictures, "messages", shown.token_ids)
        return shown.model_copy(update={"token_ids": ids, **for_a_chain(request)})

    def tokenize(self, request: TokenizeFields) -> TokenizeResult:
        """The ids of a text or a conversation."""
        if "text" in request:
            text = request["text"] + request.get("primer", "")
            ids = self.renderer.encode(text, request.get("add_special_tokens", True))
            if pictures := self.pictures(request):
                ids, _ = self._insert_pictures(pictures, "text", ids)
        else:
            fields = {"add_generation_prompt": bool(request.get("primer")), **request}
            ids = self.render(cast(RenderFields, fields)).token_ids
        return TokenizeResult.model_construct(  # validating would copy every id
            token_ids=ids, token_count=len(ids), **(for_a_chain(request) if self._vision else {})
        )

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
        traits = self._traits
        has_text = self._has_text
        call_format = self._expectations.call_format if has_text else None
        features = {
            "chat_template": self.renderer.has_template,
            "tools": call_format is not None,
            "native_tools": traits.reads_tools,
            "reasoning": traits.thinking is not None,
            "constrained_output": self._grammar_tokenizer is not None,
            "vision": self._vision is not None,
            "prompt_caches": self._caches is not None,
            "adapters": self.adapters is not None,
        }
        methods = ["generate"]
        methods += [task.name for task in TEXT_TASKS] if has_text else ["capabilities"]
        if self._caches is not None:
            methods.append("cache_prefill")
        return Capabilities(
            model=self.model.name,
            model_kind="vlm" if self.renderer.places_images else "lm",
            engine=self.model.engine,
            renderer=self.model.renderer,
            device=self.model.device,
            dtype=self.model.dtype,
            context_length=self.engine.context_length,
            vocab_size=self.model.vocab_size,
            capacity=self.engine.capacity,
            methods=methods,
            options=sorted(GenerateFields.__annotations__.keys() - self._refused.keys()),
            special_tokens=self._expectations.special_tokens() if has_text else {},
            roles=traits.roles,
            tool_call_format=call_format,
            chat_restrictions=traits.restrictions if has_text else {},
            features=features | self.engine.features,
        )

    def _insert_pictures(
        self, pictures: Sequence["Picture"], field: str, ids: list[int]
    ) -> tuple[list[int], list[PictureRange]]:
        return self._vision.insert(field, ids, pictures) if self._vision else (ids, [])

    def _load_grammar_tokenizer(self) -> Any:
        """This takes a second with the GIL held, so it cannot wait for the first job."""
        try:
            ends = sorted(token for token in self.model.end_ids if token < self.model.vocab_size)
            if not ends:
                raise Unsupported("it has no end token")
            return self.renderer.grammar_tokenizer(self.model.vocab_size, ends)
        except Unsupported as error:
            cause = f"this model's output cannot be constrained, as {error.message}"
            log.info(cause.capitalize())
            self._refused |= dict.fromkeys(CONSTRAINTS, cause)
            return None

    def _check(self, request: Mapping[str, Any]) -> None:
        for name in sorted(self._refused.keys() & request.keys()):
            if name == "reasoning_effort" and request[name] == "none" and not self._traits.thinking:
                continue  # it asks for what this model does anyway
            if name == "tenant" and request[name] == DEFAULT_TENANT:
                continue
            if request[name] not in ([], {}, "") or name in CONSTRAINTS:
                raise Unsupported(self._refused[name], field=name, hint="see capabilities.options")
