"""Picks the fastest engine that gives a model's own results, and sizes it."""

import logging
from typing import Any

from lmworker.errors import ConfigError
from lmworker.runtime.devices import memory_for_pool
from lmworker.runtime.engines import prepack
from lmworker.runtime.engines.base import Engine
from lmworker.runtime.engines.batched.attention import Unpackable
from lmworker.runtime.engines.batched.engine import BatchedEngine
from lmworker.runtime.engines.batched.pages import PAGE, PageTable, pages_for
from lmworker.runtime.engines.batched.probe import Probe
from lmworker.runtime.engines.batched.runner import Runner
from lmworker.runtime.engines.batched.scheduler import Scheduler
from lmworker.runtime.engines.batched.stock import StockRunner
from lmworker.runtime.engines.sequential import SequentialEngine
from lmworker.settings import Settings

log = logging.getLogger(__name__)
_UNSTATED_CONTEXT = 8192


def build_engine(model: Any, sample_ids: list[int], settings: Settings) -> Engine:
    """An engine that owns `model` from here on. `sample_ids` are some ordinary text."""
    context = _context_length(model, settings)
    probe, stock_attention = Probe(model, sample_ids), model.config._attn_implementation
    try:
        runner = StockRunner(model)
        probe.check(runner)
    except Exception as error:
        model.set_attn_implementation(stock_attention)
        reason = error if isinstance(error, Unpackable) else f"a packed pass raises {error!r}"
        log.warning(
            "This model runs one job at a time, without max_jobs, kv_cache_tokens, step_tokens "
            "or the prefix cache, because %s",
            reason,
        )
        return SequentialEngine(model, context)
    features = {"prepacked_weights": _prepack(model, runner, probe)}
    return _batched(runner, model.device, context, features, settings)


def _prepack(model: Any, runner: Runner, probe: Probe) -> bool:
    if not prepack.can_prepack(model.device, model.dtype):
        return False
    try:
        prepack.prepack(model)
        probe.check(runner)
    except Exception as error:
        prepack.unpack(model)
        log.warning("Prepacked weights are off: %s", error)
        return False
    return True


def _batched(
    runner: Runner, device: Any, context: int, features: dict[str, bool], settings: Settings
) -> BatchedEngine:
    on_cpu = device.type == "cpu"
    capacity = settings.max_jobs or (16 if on_cpu else 64)
    affordable = memory_for_pool(device) // (runner.bytes_per_token * PAGE)
    pages = min(affordable, capacity * pages_for(context))
    if settings.kv_cache_tokens:
        pages = pages_for(settings.kv_cache_tokens)
    if pages * PAGE < context:
        if settings.max_context or not pages:
            raise ConfigError(
                f"the KV pool holds {pages * PAGE} tokens, less than one context of {context}; "
                "lower max_context, raise kv_cache_tokens, or free some memory"
            )
        context = pages * PAGE
        log.warning("The context is cut to %d tokens, which is all that the KV pool holds", context)
    table = PageTable(pages, share=settings.prefix_cache)
    scheduler = Scheduler(table, settings.step_tokens or (64 if on_cpu else 2048))
    features = {"batching": True, "prefix_cache": settings.prefix_cache, **features}
    try:
        return BatchedEngine(runner, scheduler, capacity, context, features)
    except (RuntimeError, MemoryError) as error:
        raise ConfigError(f"kv_cache_tokens: {pages * PAGE} do not fit: {error}") from None


def _context_length(model: Any, settings: Settings) -> int:
    own: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if own and settings.max_context and settings.max_context > own:
        raise ConfigError(f"max_context: {settings.max_context} is past the model's own {own}")
    return settings.max_context or own or _UNSTATED_CONTEXT
