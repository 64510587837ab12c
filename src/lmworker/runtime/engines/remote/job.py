"""One job on an outside engine: as many requests as its answer takes.

No server can start a grammar in the middle, and each reads schemas in its own way. So the
worker's own matcher checks every token, and where one would break the grammar, asks for another.
That is rejection sampling: it chooses as a mask would, but with a request for each refusal.
A banned token is refused in the same way, where the server's strongest bias is weaker than a ban.
"""

import dataclasses
import io
import zlib
from collections.abc import Callable, Container
from contextlib import aclosing

from lmworker.errors import EngineError, Unsupported
from lmworker.runtime.engines.remote.base import Engine, Image, Offer, Request, Tokens
from lmworker.runtime.generation import Generation
from lmworker.runtime.planner import BAN

_MAX_ALLOWED = 1024
_MAX_BANS = 8


class RemoteJob:
    """Its state is the generation's, and the tokens that were refused as the next one."""

    def __init__(self, engine: Engine, offer: Offer, generation: Generation) -> None:
        self._engine = engine
        self._offer = offer
        self._generation = generation
        self._max_bias = 0.0 if "logit_bias" in offer.lacks else offer.max_logit_bias
        self._banned: set[int] = set()
        """Tokens whose bias is below the server's range, which nobody asks for but as a ban."""
        if self._max_bias < -BAN:
            bias = generation.plan.sampling.logit_bias
            self._banned = {token for token in bias if bias[token] < -self._max_bias}
        self._refused: list[int] = []
        self._is_first = True
        self.images: list[Image] = []

    def encode_images(self) -> None:
        """This takes a while, and is for a thread of its own."""
        generation = self._generation
        for picture, span in zip(generation.pictures, generation.plan.pictures, strict=True):
            file = io.BytesIO()
            picture.image.save(file, "PNG", compress_level=1)
            self.images.append(Image(file.getvalue(), span.start, span.end))

    async def run(self, on_progress: Callable[[], None]) -> None:
        """Return once the job is over."""
        generation = self._generation
        self._check_bias()
        while not generation.over:
            before = self._progress()
            request = self._request()
            # The last resort of a grammar may be a banned token.
            banned = self._banned if request.allowed_ids is None else set()
            try:
                async with aclosing(self._engine.generate(request)) as stream:
                    async for tokens in stream:
                        goes_on = self._take(tokens, banned)
                        on_progress()
                        if not goes_on:
                            break
            except EngineError:
                if not request.json_schema:  # without it, the server may do better
                    raise
            self._is_first = False
            is_stuck = self._progress() == before
            if (is_stuck and not request.json_schema) or (request.allowed_ids and self._refused):
                generation.end(EngineError("the engine gave no token that the job could take"))
            if not generation.matcher and len(self._refused) >= _MAX_BANS:
                raise Unsupported(
                    f"this engine cannot ban token {self._refused[-1]}, which the model insists "
                    "on (tool_choice none is such a ban too)",
                    field="logit_bias",
                )
            self._take_forced()
            on_progress()

    def _progress(self) -> tuple[int, int]:
        """How many tokens the answer has, and how many were refused as its next."""
        return len(self._generation.token_ids), len(self._refused)

    def _check_bias(self) -> None:
        bias = self._generation.plan.sampling.logit_bias
        most = self._offer.max_biased_tokens
        if most is not None and len(bias) > most:
            raise Unsupported(
                f"this engine takes {most} tokens, not {len(bias)}", field="logit_bias"
            )
        # The server's strongest bias forces a lone token too, but it would reorder several.
        raised = [amount for amount in bias.values() if amount > 0]
        if len(raised) > 1 and max(raised) > self._max_bias:
            raise Unsupported(
                f"this engine takes no more than {self._max_bias:g} where several tokens are "
                f"raised, not {max(raised):g}",
                field="logit_bias",
            )

    def _bias(self) -> dict[int, float]:
        """The plan's bias and the refused tokens, with each ban as the server's strongest bias."""
        if not self._max_bias:
            return {}
        bias = self._generation.plan.sampling.logit_bias | dict.fromkeys(self._refused, BAN)
        most = self._max_bias
        return {token: min(max(amount, -most), most) for token, amount in bias.items()}

    def _request(self) -> Request:
        generation = self._generation
        plan = generation.plan
        refused = self._refused
        seed = plan.sampling.seed
        progress = self._progress()
        if any(progress) or not 0 <= seed < 2**31:  # or every request would draw the same numbers
            seed = zlib.crc32(repr((seed, progress)).encode()) >> 1
        request = Request(
            token_ids=plan.prompt_ids + generation.token_ids,
            prompt_tokens=len(plan.prompt_ids),
            max_tokens=1 if refused else plan.max_tokens - len(generation.token_ids),
            sampling=plan.sampling.model_copy(update={"seed": seed, "logit_bias": self._bias()}),
            end_ids=plan.end_ids,
            logprobs=plan.logprobs,
            cache_salt=plan.cache_salt,
            images=self.images,
            adapter=generation.adapter,
        )
        if not (generation.matcher and plan.grammar):
            return request
        if self._is_first and not generation.token_ids and plan.grammar.json_schema:
            return dataclasses.replace(request, json_schema=plan.grammar.json_schema)
        allowed = generation.matcher.allowed()
        if len(allowed) > _MAX_ALLOWED and len(refused) < _MAX_BANS:
            return request
        return dataclasses.replace(request, max_tokens=1, allowed_ids=allowed[:_MAX_ALLOWED])

    def _take(self, tokens: Tokens, banned: Container[int] = ()) -> bool:
        """Whether the rest of the request is of use."""
        generation = self._generation
        if tokens.cached_tokens is not None and self._is_first:
            generation.cached_tokens = min(tokens.cached_tokens, len(generation.plan.prompt_ids))
        for at, token in enumerate(tokens.ids):
            if generation.over:
                break
            if token in banned or (generation.matcher and not generation.matcher.allows(token)):
                self._refused.append(token)
                return False
            self._refused = []
            generation.add(token, tokens.logprobs[at] if tokens.logprobs else None)
        return not generation.over

    def _take_forced(self) -> None:
        """What the grammar spells out needs no request, unless its logprobs are wanted."""
        generation = self._generation
        if generation.matcher and generation.plan.logprobs is None and not generation.over:
            self._take(Tokens(generation.matcher.draft_tokens([])))
