"""From settings to a runtime on an outside engine. The worker reads no weights, and no GPU."""

import asyncio
import dataclasses
import hashlib
import json
import logging
from typing import Any, NamedTuple

from transformers import GenerationConfig

from lmworker.errors import ConfigError
from lmworker.runtime.adapters.store import AdapterStore
from lmworker.runtime.engines import registry
from lmworker.runtime.engines.features import all_off
from lmworker.runtime.engines.remote.adapters import ServerLoader
from lmworker.runtime.engines.remote.base import Engine, Model, Offer
from lmworker.runtime.engines.remote.driver import Driver
from lmworker.runtime.engines.sizing import stated_context
from lmworker.runtime.model import fingerprint
from lmworker.runtime.model.checkpoint import Checkpoint, end_ids, sampling_defaults
from lmworker.runtime.model.gguf import GgufFile
from lmworker.runtime.model.info import ModelInfo
from lmworker.runtime.renderers.loading import load_renderer
from lmworker.runtime.runtime import Runtime
from lmworker.runtime.startup.hashes import sha256
from lmworker.runtime.vision.placeholders import Placeholders
from lmworker.runtime.vision.placement import slot_of
from lmworker.settings import Settings

log = logging.getLogger(__name__)

_OF_ENGINES = (
    *("device", "dtype", "max_jobs", "max_context", "kv_cache_tokens", "kv_cache_share"),
    *("step_tokens", "prefix_cache", "cache_dir", "cache_max_bytes", "speculation", "drafter"),
    *("native_kernels", "cuda_graphs", "overlap", "quantization", "threads"),
    *("adapter_dir", "memory_share"),
    *("engine_url", "engine_command", "engine_args", "engine_model", "engine_api_key"),
)
_NOT_JUST_TUNING = (
    "drafter",
    "quantization",
    "engine_url",
    "engine_command",
    "engine_args",
    "adapter_dir",
)
_UNSTATED_CONTEXT = 8192


class _Files(NamedTuple):
    renderer: str
    model: Model
    weights: str
    dtype: str
    ends: frozenset[int]
    defaults: dict[str, Any]


def load(settings: Settings, name: str) -> Runtime:
    """Start an engine, or raise an error that says what to change."""
    kind = registry.find(name)
    files = _read_gguf(settings) if settings.is_gguf else _read_checkpoint(settings)
    engine = kind(settings, files.model)
    loop = asyncio.new_event_loop()
    _report_unread(settings, name, engine.honours)
    try:
        offer = _within(loop.run_until_complete(engine.start()), settings)
        return _runtime(settings, name, files, Driver(engine, offer, loop, all_off()), offer)
    except BaseException:
        loop.run_until_complete(engine.stop())
        loop.close()
        raise


def _runtime(settings: Settings, name: str, files: _Files, driver: Driver, offer: Offer) -> Runtime:
    renderer = files.model.renderer
    is_own = not settings.engine_url
    sees = "images" not in offer.lacks and settings.max_images and slot_of(renderer)
    renderer.places_images |= bool(sees)
    if sees == []:
        log.warning("This worker reads no images: its chat template writes no placeholder for one")
    driver.features |= {"batching": offer.capacity > 1, "prefix_cache": settings.prefix_cache}
    driver.features |= dict.fromkeys(("speculation", "drafter"), bool(settings.drafter))
    for field in offer.lacks & {name for name, value in files.defaults.items() if value}:
        log.warning("The model's own %s is not applied, as %s has none", field, name)
    parts = [name, files.weights, offer.identity, renderer.vocabulary(), bool(sees)]
    facts = ModelInfo(
        name=settings.model,
        fingerprint=hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32],
        device=_device(driver.engine) if is_own else "attached",
        dtype=files.dtype if is_own else "unknown",
        vocab_size=files.model.vocab_size,
        end_ids=files.ends | offer.end_ids,
        sampling_defaults={n: value for n, value in files.defaults.items() if n not in offer.lacks},
        renderer=files.renderer,
        engine=name,
        lacks=offer.lacks,
    )
    vision = Placeholders(renderer, settings) if sees else None
    adapters = None
    if settings.adapter_dir:
        checkpoint = Checkpoint(
            "model", settings.model, settings.revision, settings.trust_remote_code
        )
        loader = ServerLoader(driver.engine, driver.loop, checkpoint.skeleton())
        adapters = AdapterStore(settings, loader, max(1, offer.max_adapters))
    return Runtime(facts, renderer, driver, vision, settings=settings, adapters=adapters)


def _read_gguf(settings: Settings) -> _Files:
    file = GgufFile(settings.model, settings.revision)
    name, renderer = load_renderer(file, settings, default="hf")
    model = Model(renderer, file.vocab_size, file.width, file.context_length, file.path)
    weights = sha256(file.path, settings.startup_cache_dir)
    return _Files(name, model, weights, "gguf", frozenset(), file.sampling_defaults)


def _read_checkpoint(settings: Settings) -> _Files:
    files = Checkpoint("model", settings.model, settings.revision, settings.trust_remote_code)
    name, renderer = load_renderer(files, settings)
    config = files.config()
    with files.explaining():
        text = config.get_text_config()
        path = files.file("generation_config.json")
        how = GenerationConfig.from_dict(json.loads(path.read_bytes())) if path else None
        how = how or GenerationConfig.from_model_config(config)
        context = stated_context(config) or _UNSTATED_CONTEXT
        model = Model(renderer, text.vocab_size, getattr(text, "hidden_size", None), context)
    # A hub model's folder is named for its commit, and its weights need not be on this host.
    weights = files.folder.name
    if not files.is_on_hub:
        weights = fingerprint.fingerprint(files.folder, {}, settings.startup_cache_dir)
    return _Files(name, model, weights, settings.dtype, end_ids(how), sampling_defaults(how))


def _report_unread(settings: Settings, name: str, honours: frozenset[str]) -> None:
    whose = f"a {name} server that is running already" if settings.engine_url else name
    for setting in sorted(settings.changed(*_OF_ENGINES) - honours - {"max_jobs", "max_context"}):
        if setting in _NOT_JUST_TUNING:
            raise ConfigError(f"does not apply to {whose}", field=setting)
        log.warning("The setting %s does not apply to %s", setting, whose)


def _within(offer: Offer, settings: Settings) -> Offer:
    context = settings.max_context
    jobs = settings.max_jobs
    if context and context > offer.context_length:
        raise ConfigError(
            f"{context} is past the engine's {offer.context_length}", field="max_context"
        )
    if jobs and jobs > offer.capacity:
        log.warning("The engine runs only %d jobs at once, and not max_jobs", offer.capacity)
    capacity = min(jobs or offer.capacity, offer.capacity)
    return dataclasses.replace(
        offer, capacity=capacity, context_length=context or offer.context_length
    )


def _device(engine: Engine) -> str:
    device = engine.settings.device
    if device in ("auto", "cuda") and hasattr(engine, "gpus"):
        return "cuda:0" if engine.gpus else "cpu"
    return device
