"""A request with nothing left to decide.

It is journalled at the first start, because templates print the date and defaults change:
a worker that takes the job over must run the very same one.
"""

import hashlib
from array import array
from typing import Any

from pydantic import BaseModel, ConfigDict


class Sampling(BaseModel):
    """How each token is chosen. The defaults are the neutral values."""

    model_config = ConfigDict(frozen=True)

    seed: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: dict[int, float] = {}


class ReplyShape(BaseModel):
    """What an answer to a conversation may hold beside text."""

    model_config = ConfigDict(frozen=True)

    thinking: tuple[str, str] | None = None
    """The markers around any reasoning."""
    is_thinking: bool = False
    """The prompt has opened the reasoning already."""
    is_harmony: bool = False
    is_primed: bool = False
    calls: str | None = None
    """The name of the calls' format."""
    calls_follow_text: bool = True
    calls_end_thinking: bool = False
    """Calls that end the answer count, even if the model has not closed its reasoning."""
    message_gap: str = ""
    """What stands between two of harmony's messages, in the text or in the reasoning."""
    is_single_call: bool = False
    """The answer ends after its first call."""
    space_can_stop: bool = False
    """White space counts for stop strings at once, though a call after it would drop it."""
    is_strict: bool = False
    """A grammar holds the calls to the letter of their format."""
    tools: dict[str, dict[str, bool]] = {}
    """Those that may be called, each with its plain strings, and whether those may be null."""
    tokens: dict[str, int] = {}
    """The markers, or parts of them, that are tokens of their own."""


class Grammar(BaseModel):
    """What an answer is held to, in llguidance's form, and the field that asked for it."""

    model_config = ConfigDict(frozen=True)

    field: str
    source: str
    json_schema: dict[str, Any] | None = None
    """The same as a schema, for an outside engine, if the whole answer is that JSON."""
    limits_numbers: bool = False
    """It has JSON in it, whose numbers may have only so many digits."""


class PictureRange(BaseModel):
    """The positions of a prompt that stand for a picture. The picture stays in the request."""

    model_config = ConfigDict(frozen=True)

    digest: str
    start: int
    end: int


class AdapterVersion(BaseModel):
    """An adapter as it was when a job began."""

    model_config = ConfigDict(frozen=True)

    name: str
    digest: str


class Plan(BaseModel):
    """Everything that shapes an answer."""

    model_config = ConfigDict(frozen=True)

    model: str
    prompt_ids: list[int]
    sampling: Sampling
    max_tokens: int
    end_ids: frozenset[int] = frozenset()
    stop: list[str] = []
    stop_special_tokens: dict[str, int] = {}
    """The special tokens that stop strings spell, and that the text leaves out."""
    primer: str = ""
    skip_special_tokens: bool = True
    cache_salt: str = ""
    metadata: Any = None
    reply: ReplyShape | None = None
    grammar: Grammar | None = None
    logprobs: int | None = None
    pictures: list[PictureRange] = []
    cache: str | None = None
    cache_tokens: int | None = None
    adapter: AdapterVersion | None = None

    def with_adapter(self, adapter: AdapterVersion) -> "Plan":
        """The salt keeps cached prefixes apart. No request can give one that starts so."""
        salt = f"\0\0{adapter.digest}\0{self.cache_salt}"
        return self.model_copy(update={"adapter": adapter, "cache_salt": salt})

    def fingerprint(self, of_the_model: str) -> str:
        """The job's. With an adapter, no worker of an earlier release takes it for its own."""
        return (
            f"{of_the_model} with adapter {self.adapter.digest}" if self.adapter else of_the_model
        )

    def marked_ids(self) -> list[int]:
        """The prompt as a cache knows it. Pictures share their ids, so those become digests."""
        ids = list(self.prompt_ids)
        for picture in self.pictures:
            length = picture.end - picture.start
            noise = hashlib.shake_256(picture.digest.encode()).digest(8 * length)
            ids[picture.start : picture.end] = (word | -(2**63) for word in array("q", noise))
        return ids
