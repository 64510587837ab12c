"""What lmworker asks of an outside engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lmworker.protocol.plan import Sampling
from lmworker.runtime.generation import LogprobPairs
from lmworker.runtime.renderers.base import Renderer
from lmworker.settings import Settings

_OVERWHELMING = 1000.0


class EngineLost(Exception):
    """The engine is past use. The worker hands its jobs back, and exits."""


@dataclass(frozen=True)
class Model:
    """What the worker has read from the model's own files."""

    renderer: Renderer
    vocab_size: int
    width: int | None
    context_length: int
    gguf: Path | None = None


@dataclass(frozen=True)
class Offer:
    """What a started engine can do."""

    capacity: int
    """How many jobs it runs at once."""
    context_length: int
    lacks: frozenset[str] = frozenset({"images", "no_repeat_ngram_size"})
    """The fields of `generate` that it cannot honour. They are refused."""
    end_ids: frozenset[int] = frozenset()
    """Tokens that it knows to end an answer, beside those of the model's files."""
    identity: str = ""
    """Whatever it can tell of its weights. Workers must agree on it to take over jobs."""
    max_logit_bias: float = math.inf
    """The largest bias that it applies, up or down. A job with a larger one is refused."""
    max_biased_tokens: int | None = None
    """How many tokens a job's `logit_bias` may name."""
    max_adapters: int = 0
    """How many it can have loaded, if it honours `adapter_dir`."""


class Image(NamedTuple):
    """A picture, and the positions of its placeholder."""

    png: bytes
    start: int
    end: int


@dataclass(frozen=True)
class Request:
    """Ids to continue. A job can be several requests, each of which has the answer so far."""

    token_ids: list[int]
    prompt_tokens: int
    """How many of the ids are the job's own prompt."""
    max_tokens: int
    sampling: Sampling
    """Its seed is below 2^31."""
    end_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    json_schema: dict[str, Any] | None = None
    """A hint. lmworker checks every token, and steers the answer where it would go wrong."""
    allowed_ids: list[int] | None = None
    """At most 1,024 tokens, of which one must be chosen. `biased` does that for most engines."""
    cache_salt: str = ""
    images: Sequence[Image] = ()
    adapter: str | None = None
    """A name that `load_adapter` was given."""

    def biased(self, strength: float = _OVERWHELMING) -> Sampling:
        """The sampling, with any `allowed_ids` as a bias that stays within ±`strength`."""
        how = self.sampling
        if self.allowed_ids is None:
            return how
        # Only the differences among the allowed tokens count, so the highest bias moves to the top.
        asked = {token: how.logit_bias.get(token, 0.0) for token in self.allowed_ids}
        lift = strength - max(asked.values(), default=0.0)
        bias = {token: min(max(own + lift, -strength), strength) for token, own in asked.items()}
        # A penalty that divides would take the bias for the model's own liking.
        changes = {"logit_bias": bias, "repetition_penalty": 1.0}
        return how.model_copy(update={**changes, "top_k": min(how.top_k or len(bias), len(bias))})


class Tokens(NamedTuple):
    """More of an answer. The end token is among the ids."""

    ids: list[int]
    logprobs: list[LogprobPairs] | None = None
    """For each id, pairs of an id and its log-probability: its own, and then the likeliest."""
    cached_tokens: int | None = None


class Engine(ABC):
    """All its methods run on one event loop."""

    honours: frozenset[str] = frozenset()
    """The engine settings that it reads. The worker reports any other that is set."""
    kv_usage: float | None = None
    """The share of its KV memory that is in use, if `check` keeps this up to date."""

    def __init__(self, settings: Settings, model: Model) -> None:
        self.settings = settings
        self.model = model

    @abstractmethod
    async def start(self) -> Offer:
        """Get ready, or raise a `ConfigError`."""

    @abstractmethod
    def generate(self, request: Request) -> AsyncGenerator[Tokens, None]:
        """Yield tokens. Closing the generator or cancelling its task aborts the work.

        It may stop early after any token, and is then asked for the rest. An `lmworker.Error`
        fails the job, unless `check` finds the engine lost.
        """

    async def load_adapter(self, name: str, folder: Path) -> None:
        """Load a PEFT LoRA adapter that suits the model, or raise an `lmworker.Error`."""
        raise NotImplementedError

    async def unload_adapter(self, name: str) -> None:
        """Free an adapter that no request uses."""
        raise NotImplementedError

    async def check(self) -> None:  # noqa: B027
        """Raise `EngineLost` if the engine has died. This is called every few seconds."""

    async def stop(self) -> None:  # noqa: B027
        """Free whatever `start` took, even if that failed."""
