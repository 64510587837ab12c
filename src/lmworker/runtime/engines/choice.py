"""Picks the engine for a model, and sizes it."""

import logging
from typing import Any

from lmworker.errors import ConfigError
from lmworker.runtime.devices import memory_for_pool
from lmworker.runtime.engines.base import Engine
from lmworker.runtime.engines.batched.attention import Unpackable
from lmworker.runtime.engines.batched.engine import BatchedEngine
from lmworker.runtime.engines.batched.pages import PAGE, PageTable, pages_for
from lmworker.runtime.engines.batched.scheduler import Scheduler
from lmworker.runtime.engines.fast_paths import fastest_runner, fastest_sampler
from lmworker.runtime.engines.sampler import Sampler
from lmworker.runtime.engines.sequential import SequentialEngine
from lmworker.runtime.engines.speculation.cost import Cost
from lmworker.runtime.engines.speculation.drafter import Drafter
from lmworker.runtime.engines.speculation.speculator import Speculator
from lmworker.settings import Settings

log = logging.getLogger(__name__)
_UNSTATED_CONTEXT = 8192


def build_engine(model: Any, draft_model: Any, sample_ids: list[int], settings: Settings) -> Engine:
    """An engine that owns the models from here on. `sample_ids` are some ordinary text."""
    context = _context_length(model, settings)
    try:
        runner, features = fastest_runner(model, sample_ids, settings.native_kernels)
    except Unpackable as reason:
        if draft_model is not None:
            raise ConfigError(f"drafter: this model cannot use one, because {reason}") from None
        log.warning(
            "This model runs one job at a time, without max_jobs, kv_cache_tokens, step_tokens, "
            "speculation or the prefix cache, because %s",
            reason,
        )
        return SequentialEngine(model, context)

    on_cpu = model.device.type == "cpu"
    capacity = settings.max_jobs or (16 if on_cpu else 64)
    step_tokens = settings.step_tokens or (64 if on_cpu else 2048)
    sample, drafter = fastest_sampler(on_cpu and settings.native_kernels), None
    if draft_model is not None:
        drafter = _drafter(draft_model, model, sample, sample_ids, settings)
    token_bytes = runner.bytes_per_token + (drafter.runner.bytes_per_token if drafter else 0)
    affordable = memory_for_pool(model.device) // (token_bytes * PAGE)
    pages, context = _pool_size(min(affordable, capacity * pages_for(context)), context, settings)
    table = PageTable(pages, share=settings.prefix_cache)
    speculator = None
    if settings.speculation:
        speculator = Speculator(table, Cost.of(runner, sample_ids), drafter)
    features |= {"batching": True, "prefix_cache": settings.prefix_cache}
    features |= {"speculation": settings.speculation, "drafter": drafter is not None}
    try:
        if drafter:
            drafter.runner.allocate(pages)
        scheduler = Scheduler(table, step_tokens)
        return BatchedEngine(runner, sample, scheduler, speculator, capacity, context, features)
    except (RuntimeError, MemoryError) as error:
        raise ConfigError(f"kv_cache_tokens: {pages * PAGE} do not fit: {error}") from None


def _drafter(
    model: Any, target: Any, sample: Sampler, sample_ids: list[int], settings: Settings
) -> Drafter:
    try:
        runner, _ = fastest_runner(model, sample_ids, settings.native_kernels)
    except Unpackable as reason:
        raise ConfigError(f"drafter: {settings.drafter} cannot draft, because {reason}") from None
    sizes = (each.get_input_embeddings().num_embeddings for each in (model, target))
    context = _own_context(model) or _UNSTATED_CONTEXT
    return Drafter(runner, sample, Cost.of(runner, sample_ids), min(sizes), context)


def _pool_size(pages: int, context: int, settings: Settings) -> tuple[int, int]:
    """The pool's pages, and the context that they allow."""
    if settings.kv_cache_tokens:
        pages = pages_for(settings.kv_cache_tokens)
    if pages * PAGE >= context:
        return pages, context
    if settings.max_context or not pages:
        raise ConfigError(
            f"the KV pool holds {pages * PAGE} tokens, less than one context of {context}; "
            "lower max_context, raise kv_cache_tokens, or free some memory"
        )
    log.warning(
        "The context is cut to %d tokens, which is all that the KV pool holds", pages * PAGE
    )
    return pages, pages * PAGE


def _context_length(model: Any, settings: Settings) -> int:
    own = _own_context(model)
    if own and settings.max_context and settings.max_context > own:
        raise ConfigError(f"max_context: {settings.max_context} is past the model's own {own}")
    return settings.max_context or own or _UNSTATED_CONTEXT


def _own_context(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)
