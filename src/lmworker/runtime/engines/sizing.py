"""How many jobs and tokens an engine takes, from the settings and the memory that is left."""

import bisect
import logging
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from lmworker.errors import ConfigError
from lmworker.protocol.plan import Sampling
from lmworker.runtime.devices import free_memory, room_in_share
from lmworker.runtime.engines.batched.layout import CacheLayout, PoolSize
from lmworker.runtime.engines.batched.pages import PAGE, pages_for
from lmworker.runtime.engines.batched.runner import PictureRows, Runner
from lmworker.runtime.engines.batched.scheduler import PREFILL_ONLY_FACTOR
from lmworker.runtime.engines.batched.sequence import FIRST_STATE, Sequence, Span
from lmworker.runtime.engines.sampling.outputs import StepOutputs
from lmworker.runtime.engines.sampling.row import SamplingRow
from lmworker.runtime.engines.sampling.sampler import Sampler
from lmworker.runtime.engines.speculation.speculator import MAX_DRAFT_TOKENS
from lmworker.settings import Settings

log = logging.getLogger(__name__)
_UNSTATED_CONTEXT = 8192
_LATE_TOKENS = 64
"""The trial step has this many at the end of a full context, where attention needs most memory."""
LONGEST_INDIVISIBLE = 2048
"""The window pages hold a span this long, as of a picture whose tokens see each other both ways."""
_STATES_PER_JOB = 3
"""One is the job's own. The others are for snapshots, and for draft tokens."""


class Limits(NamedTuple):
    """The settings, with the device's defaults filled in."""

    capacity: int
    context: int
    step_tokens: int
    decode_tokens: int
    """The most tokens that decoding sequences put in a step, draft tokens included."""

    @classmethod
    def of(cls, model: Any, settings: Settings) -> Self:
        """Raises if the settings ask for more than the model has."""
        on_cpu = model.device.type == "cpu"
        own = stated_context(model.config)
        if own and settings.max_context and settings.max_context > own:
            raise ConfigError(
                f"{settings.max_context} is past the model's own {own}", field="max_context"
            )
        if settings.kv_cache_tokens and settings.kv_cache_share:
            raise ConfigError("kv_cache_tokens and kv_cache_share: give one, not both")
        capacity = settings.max_jobs or default_capacity(on_cpu)
        tokens_per_job = 1 + MAX_DRAFT_TOKENS if settings.speculation else 1
        return cls(
            capacity=capacity,
            context=settings.max_context or own_context(model),
            step_tokens=settings.step_tokens or (64 if on_cpu else 2048),
            decode_tokens=capacity * tokens_per_job,
        )


def default_capacity(on_cpu: bool) -> int:
    """How many jobs run at once, unless `max_jobs` says."""
    return 16 if on_cpu else 64


def own_context(model: Any) -> int:
    """The longest sequence that a model takes."""
    return stated_context(model.config) or _UNSTATED_CONTEXT


@torch.inference_mode()
def trial_step(
    runner: Runner, sample: Sampler, limits: Limits, picture: PictureRows | None = None
) -> None:
    """Run the largest step that the scheduler can make, so that torch reserves its memory.

    The step's results are of no use, so all its pages are the same one.
    `picture` is any of the model's, if it reads them.
    """
    runner.allocate(PoolSize(1))
    torch.cuda.empty_cache()  # of what loading, joining or quantizing the weights has freed
    spans = _largest_step(limits)
    if picture:
        spans = _with_picture(spans, picture, limits)
    sampling = Sampling(top_k=50, top_p=0.9, repetition_penalty=1.1)
    row = SamplingRow(sampling, np.arange(1), 1, logprobs=1)
    try:
        logits = runner.run(spans, picture)
        StepOutputs(logits, [row] * len(logits), sample).result()
    except torch.OutOfMemoryError:
        raise ConfigError(
            "the model fits, but its largest step does not", hint="lower step_tokens or max_jobs"
        ) from None


def pool_size(
    device: torch.device,
    layout: CacheLayout,
    limits: Limits,
    settings: Settings,
    drafter_bytes_per_token: int = 0,
) -> tuple[PoolSize, int]:
    """The sizes of the pools, and the context length that they allow.

    States, or windows, get up to half of the memory, as they decide how many jobs can run. Next
    comes what one job with a full context needs, unless `max_context` puts that first. The rest
    gives every job the same length, as great as it can be.
    """
    # Main memory is shared with other programs.
    share = settings.kv_cache_share or (0.9 if device.type == "cuda" else 0.25)
    for_adapters = settings.adapter_max_bytes if settings.adapter_dir else 0
    own_room = room_in_share(device, settings.memory_share)
    budget = int(min((free_memory(device) - for_adapters) * share, (own_room - for_adapters) * 0.9))
    states = 0
    if layout.states:
        for_states = budget // 2
        if settings.max_context:  # a context that was asked for cannot be cut
            context_pages = pages_for(limits.context)
            one_job = PoolSize(context_pages, min(context_pages, _window_pages(layout, limits, 0)))
            drafter_bytes = context_pages * PAGE * drafter_bytes_per_token
            for_states = min(for_states, budget - pool_bytes(layout, one_job) - drafter_bytes)
        states = max(2, min(for_states // layout.state_bytes, _STATES_PER_JOB * limits.capacity))

    least_spare = 0
    if layout.window_bytes and not settings.max_context:
        affordable = budget // 2 // (PAGE * layout.window_bytes)
        least_spare = max(0, affordable - _window_pages(layout, limits, 0))

    def size_for(pages: int) -> PoolSize:
        spare = max(least_spare, pages - pages_for(limits.context))
        if settings.kv_cache_tokens:
            spare = pages
        return PoolSize(pages, min(pages, _window_pages(layout, limits, spare)), states)

    def is_too_large(pages: int) -> bool:
        drafter_bytes = pages * PAGE * drafter_bytes_per_token
        return pool_bytes(layout, size_for(pages)) + drafter_bytes > budget

    if settings.kv_cache_tokens:
        pages = pages_for(settings.kv_cache_tokens)
    else:
        candidates = range(1, limits.capacity * pages_for(limits.context) + 1)
        pages = bisect.bisect_left(candidates, True, key=is_too_large)
    context = min(limits.context, pages * PAGE)
    if not pages or (settings.max_context and context < limits.context):
        lower = "max_context or adapter_max_bytes" if for_adapters else "max_context"
        higher = "memory_share" if settings.memory_share else "kv_cache_tokens or kv_cache_share"
        raise ConfigError(
            f"the KV pool holds {pages * PAGE} tokens, less than one context of {limits.context}",
            hint=f"lower {lower}, raise {higher}, or free some memory",
        )
    if context < limits.context:
        log.warning("The context is cut to %d tokens, all that the KV pool holds", context)
    size = size_for(pages)
    _warn_of_fewer_jobs(layout, size, limits.capacity)
    return size, context


def pool_bytes(layout: CacheLayout, size: PoolSize) -> int:
    """The memory that pools of a size take."""
    full_bytes = layout.bytes_per_token - layout.window_bytes
    window_pages = size.window_pages or size.pages
    kv_bytes = PAGE * (size.pages * full_bytes + window_pages * layout.window_bytes)
    return kv_bytes + (FIRST_STATE + size.states) * layout.state_bytes


def _warn_of_fewer_jobs(layout: CacheLayout, size: PoolSize, capacity: int) -> None:
    """Say so if jobs will wait for a slot or a window, though there are pages to spare."""
    if 0 < size.states < capacity:
        log.warning(
            "Only %d jobs run at once, and not %d, as the memory holds no more recurrent state",
            size.states,
            capacity,
        )
    windows = size.window_pages // (pages_for(layout.window) + 1)
    if 0 < size.window_pages < size.pages and windows < capacity:
        log.warning(
            "Only %d jobs of over %d tokens run at once, and not %d, as the memory holds no more "
            "sliding windows. A lower max_context may leave them more",
            windows,
            layout.window,
            capacity,
        )


def _window_pages(layout: CacheLayout, limits: Limits, spare: int) -> int:
    """What one job needs, and up to `spare` more. It is 0 if no job can outgrow a window."""
    if not 0 < layout.window < limits.context:
        return 0
    longest_span = max(PREFILL_ONLY_FACTOR * limits.step_tokens, LONGEST_INDIVISIBLE)
    for_one_job = pages_for(layout.window + longest_span) + 1
    # A second window for each job lets the prefix cache keep the end of its prompt.
    for_all_jobs = 2 * limits.capacity * (pages_for(layout.window) + 1)
    return for_one_job + min(spare, for_all_jobs)


def stated_context(config: Any) -> int | None:
    """The longest sequence that a model's config allows, if it says."""
    stated = getattr(config.get_text_config(), "max_position_embeddings", None)
    return stated if stated and stated > 0 else None  # XLNet says -1 for no limit


def _largest_step(limits: Limits) -> list[Span]:
    """A full budget of prefill, a chunk late in a long prompt, and every job with a full draft."""
    spans: list[Span] = []
    budget = PREFILL_ONLY_FACTOR * limits.step_tokens
    while budget > 0 and len(spans) < limits.capacity:
        spans.append(_span(min(budget, limits.context), outputs=0))
        budget -= limits.context
    late = min(_LATE_TOKENS, limits.context)
    spans.append(_span(late, outputs=0, start=limits.context - late))
    per_job = min(limits.context, limits.decode_tokens // limits.capacity)
    return spans + [_span(per_job, outputs=per_job)] * limits.capacity


def _with_picture(spans: list[Span], picture: PictureRows, limits: Limits) -> list[Span]:
    """A step with one more span, of a picture. A two-way one can exceed the step's budget."""
    rows = len(picture.ids)
    longest = rows if picture.lookahead is None else min(LONGEST_INDIVISIBLE, limits.context)
    span = _span(max(1, longest // rows) * rows, outputs=0)
    span.ids = [-1 - at % rows for at in range(len(span.ids))]
    return [span, *spans]


def _span(tokens: int, outputs: int, start: int = 0) -> Span:
    sequence = Sequence([])
    sequence.pages = [0] * pages_for(start + tokens)
    return Span(sequence, start, [0] * tokens, outputs)
