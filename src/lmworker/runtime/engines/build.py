"""Assembles the torch engine for a loaded model: batched if possible, else sequential."""

import logging
from contextlib import ExitStack
from typing import Any, NamedTuple

from lmworker.errors import ConfigError
from lmworker.runtime.devices import emulates
from lmworker.runtime.engines import cpu_path
from lmworker.runtime.engines.base import EngineLoop
from lmworker.runtime.engines.batched.engine import BatchedEngine
from lmworker.runtime.engines.batched.layout import CannotBatch, PoolSize
from lmworker.runtime.engines.batched.pages import PAGE, PageTable
from lmworker.runtime.engines.batched.probe import PicturePrompt
from lmworker.runtime.engines.batched.prompt_inputs import PromptInputs
from lmworker.runtime.engines.batched.runner import Runner
from lmworker.runtime.engines.batched.scheduler import Scheduler
from lmworker.runtime.engines.cpu_path import Startup
from lmworker.runtime.engines.families.ops import Unsupported
from lmworker.runtime.engines.fast_paths import (
    fastest_runner,
    fastest_sampler,
    overlap_of,
    warn_of_old_gpu,
)
from lmworker.runtime.engines.features import Features, all_off
from lmworker.runtime.engines.sampling.sampler import Sampler
from lmworker.runtime.engines.sequential import SequentialEngine
from lmworker.runtime.engines.sizing import Limits, own_context, pool_size, trial_step
from lmworker.runtime.engines.speculation.cost import Cost
from lmworker.runtime.engines.speculation.drafter import Drafter
from lmworker.runtime.engines.speculation.speculator import Speculator
from lmworker.runtime.model.mapped import MappedWeights
from lmworker.runtime.startup.memo import Memo
from lmworker.runtime.vision.handover import Effects
from lmworker.runtime.vision.language_model import language_model, without_vision
from lmworker.runtime.vision.processor import VisionProcessor
from lmworker.runtime.vision.tower import Tower, split
from lmworker.runtime.widening import InFloat32
from lmworker.settings import Settings

log = logging.getLogger(__name__)


class _Parts(NamedTuple):
    text_model: Any
    runner: Runner
    tower: Tower | None
    picture_prompt: PicturePrompt | None


def build_engine(
    model: Any,
    draft_model: Any,
    sample_ids: list[int],
    settings: Settings,
    vision: VisionProcessor | None = None,
    startup: Startup | None = None,
) -> EngineLoop:
    """An engine that owns the models from here on. `sample_ids` are some ordinary text.

    Raises `CannotBatch` only if `startup` needs the CPU's kernels, and they do not run the model.
    """
    startup = startup or Startup(Memo())
    limits = Limits.of(model, settings)
    features = all_off()
    warn_of_old_gpu(model.device, settings)
    try:
        parts = _remembered_parts(model, vision, startup, features)
        if parts is None:
            parts = _checked_parts(model, vision, sample_ids, limits, settings, startup, features)
    except CannotBatch as reason:
        if startup.needs_native:
            raise
        if settings.adapter_dir:
            raise ConfigError(
                f"this model cannot take adapters, because {reason}", field="adapter_dir"
            ) from None
        if draft_model is not None:
            raise ConfigError(
                f"this model cannot use one, because {reason}", field="drafter"
            ) from None
        log.warning(
            "This model runs one job at a time, without max_jobs, a KV pool, step_tokens, "
            "speculation or caches, because %s%s",
            reason,
            "; max_images 0 may batch its text" if vision else "",
        )
        return SequentialEngine(model, limits.context, vision)

    text_model, runner, tower, picture_prompt = parts
    if tower:
        tower.take_over(widens=features["native_kernels"] and emulates(model.dtype))
    sample = fastest_sampler(text_model, settings, features, startup.memo)
    overlap = overlap_of(runner, text_model, sample_ids, features) if settings.overlap else None
    drafter = None
    if draft_model is not None:
        drafter = _drafter(draft_model, text_model, sample, sample_ids, limits, settings)
    cost = _cost(runner, sample_ids, startup.memo) if settings.speculation else None

    # The pool gets the memory that is left after the largest step.
    if text_model.device.type != "cpu":
        trial_step(runner, sample, limits, picture_prompt.picture.rows if picture_prompt else None)
    layout = runner.layout
    drafter_bytes = drafter.runner.layout.bytes_per_token if drafter else 0
    size, context_length = pool_size(text_model.device, layout, limits, settings, drafter_bytes)
    table = PageTable(size, settings.prefix_cache, layout.window, layout.rope_switch)

    features["batching"] = True
    features["prefix_cache"] = settings.prefix_cache
    features["speculation"] = settings.speculation
    features["drafter"] = drafter is not None
    try:
        if drafter:
            drafter.runner.allocate(PoolSize(size.pages))
        return BatchedEngine(
            runner=runner,
            sample=sample,
            scheduler=Scheduler(table, limits.step_tokens),
            speculator=Speculator(table, cost, drafter) if cost else None,
            prompt_inputs=PromptInputs(runner, table, tower),
            overlap=overlap,
            capacity=limits.capacity,
            context_length=context_length,
            features=features,
        )
    except (RuntimeError, MemoryError) as error:
        setting = "kv_cache_tokens" if settings.kv_cache_tokens else "kv_cache_share"
        raise ConfigError(
            f"{size.pages * PAGE} tokens do not fit: {error}", field=setting
        ) from None


def _checked_parts(
    model: Any,
    vision: VisionProcessor | None,
    sample_ids: list[int],
    limits: Limits,
    settings: Settings,
    startup: Startup,
    features: Features,
) -> _Parts:
    tower = None
    picture_prompt = None
    with ExitStack() as stack:
        if startup.quantization:  # the full weights may be larger than the memory
            stack.enter_context(MappedWeights(model).released_after_use())
        if startup.needs_native and emulates(model.dtype):
            stack.enter_context(InFloat32())
        if vision:
            text_model, tower, picture_prompt = split(model, vision, sample_ids)
            startup.memo.values["picture_effects"] = tuple(tower.effects)
        else:
            text_model = without_vision(model, sample_ids)
        tokens = limits.decode_tokens
        runner = fastest_runner(
            text_model, sample_ids, tokens, settings, features, startup, picture_prompt
        )
    return _Parts(text_model, runner, tower, picture_prompt)


def _remembered_parts(
    model: Any, vision: VisionProcessor | None, startup: Startup, features: Features
) -> _Parts | None:
    """The same, if the model has passed on the CPU's kernels at an earlier start."""
    if not cpu_path.has_passed(startup.memo):
        return None
    text_model = language_model(model) if hasattr(model.config, "vision_config") else model
    try:
        runner = cpu_path.remembered_runner(text_model, startup)
    except Unsupported:  # the checks will find it again, and say why
        return None
    features["native_kernels"] = True
    features["prepacked_weights"] = True
    tower = None
    if vision:
        tower = Tower(model, vision, Effects(*startup.memo.values["picture_effects"]))
    return _Parts(text_model, runner, tower, None)


def _cost(runner: Runner, sample_ids: list[int], memo: Memo) -> Cost:
    name = f"cost on {runner.cache_identity}"
    if name not in memo.values:
        memo.values[name] = tuple(Cost.of(runner, sample_ids))
    return Cost(*memo.values[name])


def _drafter(
    model: Any,
    target: Any,
    sample: Sampler,
    sample_ids: list[int],
    limits: Limits,
    settings: Settings,
) -> Drafter:
    try:
        tokens = limits.decode_tokens
        runner = fastest_runner(model, sample_ids, tokens, settings, all_off(), Startup(Memo()))
        if runner.layout.states:
            raise CannotBatch("it keeps recurrent state")
    except CannotBatch as reason:
        raise ConfigError(
            f"{settings.drafter} cannot draft, because {reason}", field="drafter"
        ) from None
    vocab_size = min(each.get_input_embeddings().num_embeddings for each in (model, target))
    return Drafter(runner, sample, Cost.of(runner, sample_ids), vocab_size, own_context(model))
