"""From settings to a runtime: the one load of a worker's life."""

import functools
import gc
import logging
from typing import Any

import torch
import transformers

from lmworker.errors import ConfigError
from lmworker.runtime.adapters.folder import AdapterFolder
from lmworker.runtime.adapters.loading import LoraLoader, new_targets
from lmworker.runtime.adapters.store import AdapterStore
from lmworker.runtime.caches.identity import caches_for
from lmworker.runtime.devices import choose_device, choose_dtype, configure_allocator, keep_within
from lmworker.runtime.encoders.recipe import find_encoder
from lmworker.runtime.engines import cpu_path, registry
from lmworker.runtime.engines.batched.engine import BatchedEngine
from lmworker.runtime.engines.batched.layout import CannotBatch
from lmworker.runtime.engines.build import build_engine
from lmworker.runtime.engines.cpu_path import Startup
from lmworker.runtime.engines.families.registry import has_family
from lmworker.runtime.engines.weights.quantized import quantize
from lmworker.runtime.model.checkpoint import Checkpoint, end_ids, sampling_defaults
from lmworker.runtime.model.fingerprint import fingerprint
from lmworker.runtime.model.info import ModelInfo
from lmworker.runtime.preflight import checks, gpu_count
from lmworker.runtime.renderers.base import Renderer
from lmworker.runtime.renderers.loading import load_renderer
from lmworker.runtime.renderers.none import NoRenderer
from lmworker.runtime.runtime import Runtime
from lmworker.runtime.startup.folder import path_for
from lmworker.runtime.startup.memo import Memo
from lmworker.runtime.vision.placement import slot_of
from lmworker.runtime.vision.processor import VisionProcessor
from lmworker.settings import Settings

log = logging.getLogger(__name__)

_SAMPLE_TEXT = (
    "The ferry left at six, and by noon the island was in sight. We counted four boats, "
    "two gulls and one lighthouse before the rain came in from the west."
)
_FEWEST_REMEMBERED = 10_000_000
"""A model with fewer weights is checked and quantized too quickly to be worth a file."""


def load(settings: Settings) -> Runtime:
    """Load the model, or raise a `ConfigError` that says what to change."""
    if settings.log_format == "json":
        _take_over_logs()
    if settings.adapter_dir:
        AdapterFolder(settings.adapter_dir)  # a wrong path should not cost a whole load
    if encoder := find_encoder(settings):
        from lmworker.runtime.encoders.loading import load_encoder

        return load_encoder(*encoder, settings)
    settings = _with_its_gpus(settings)
    name = registry.choose(settings)
    if name == "torch":
        configure_allocator()
    checks.check(settings, name)
    if name != "torch":
        from lmworker.runtime.engines.remote import loading as remote

        return remote.load(settings, name)
    runtime = _load(settings)
    gc.collect()  # a runner may have copied the weights, and modules refer to each other
    return runtime


def _with_its_gpus(settings: Settings) -> Settings:
    """A worker that was given no GPUs of its own takes the first ones."""
    count = gpu_count.gpus_per_worker(settings)
    if count == 1 or settings.device not in ("auto", "cuda"):
        return settings
    return settings.model_copy(update={"device": "cuda:" + ",".join(map(str, range(count)))})


def _take_over_logs() -> None:
    """These libraries print through handlers and progress bars of their own."""
    transformers.logging.disable_progress_bar()
    for name in ("transformers", "huggingface_hub", "torch"):
        logger = logging.getLogger(name)
        logger.handlers = []
        logger.propagate = True


def _load(settings: Settings) -> Runtime:
    device = choose_device(settings.device)
    keep_within(device, settings.memory_share)
    if settings.drafter and not settings.speculation:
        raise ConfigError("has no use while speculation is off", field="drafter")
    if settings.threads:
        torch.set_num_threads(settings.threads)
    files = Checkpoint("model", settings.model, settings.revision, settings.trust_remote_code)
    config = files.config()
    if settings.native_kernels and has_family(config.get_text_config(decoder=True).model_type):
        # It warns that Qwen3.5's own code is slow, but that code runs only for the checks.
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
    renderer_name, renderer = load_renderer(files, settings)
    vision = _vision_processor(files, renderer, settings)
    load_for = functools.partial(
        _load_for, files, renderer_name, renderer, vision, device, settings
    )
    if device.type == "cpu" and cpu_path.is_expected(config, settings):
        try:
            return load_for(on_native_kernels=True)
        except CannotBatch as reason:
            log.info("Loading the model again for torch's kernels, because %s", reason)
        gc.collect()
    return load_for(on_native_kernels=False)


def _load_for(
    files: Checkpoint,
    renderer_name: str,
    renderer: Renderer,
    vision: VisionProcessor | None,
    device: torch.device,
    settings: Settings,
    on_native_kernels: bool,
) -> Runtime:
    """With `on_native_kernels`, this raises `CannotBatch` if it needs them and cannot have them."""
    dtype = choose_dtype(settings.dtype, device, on_native_kernels)
    model = files.model(dtype, device, with_vision=vision is not None)
    weights = fingerprint(files.folder, renderer.vocabulary(), settings.startup_cache_dir)
    if settings.quantization != "none":
        weights += f"-{settings.quantization}"
    if vision:
        weights += f"-{vision.fingerprint}"
    startup = _startup(model, weights, settings, on_native_kernels)
    if settings.adapter_dir:
        startup = startup._replace(targets=new_targets(model))
    if settings.quantization != "none" and not on_native_kernels:
        _quantize_on_torch(model, settings)
    draft_model = None
    if settings.drafter:
        draft_model = _draft_model(renderer_name, renderer, device, settings)

    vocab_size = model.get_input_embeddings().num_embeddings
    info = ModelInfo(
        name=settings.model,
        fingerprint=weights,
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        vocab_size=vocab_size,
        end_ids=end_ids(model.generation_config),
        sampling_defaults=sampling_defaults(model.generation_config),
        renderer=renderer_name,
    )
    has_no_tokenizer = isinstance(renderer, NoRenderer)
    sample = _SAMPLE_TEXT.encode() if has_no_tokenizer else renderer.encode(_SAMPLE_TEXT, True)
    sample_ids = [token % vocab_size for token in sample]
    model_type = (model.config.get_text_config() if vision else model.config).model_type
    engine = build_engine(model, draft_model, sample_ids * 32, settings, vision, startup)
    if settings.quantization != "none":
        engine.features[f"{settings.quantization}_weights"] = True
    startup.memo.save()
    caches = None
    if isinstance(engine, BatchedEngine):
        caches = caches_for(engine.runner, info, model_type, settings)
    adapters = None
    if startup.targets is not None:
        adapters = AdapterStore(settings, LoraLoader(startup.targets, dtype, device))
    return Runtime(info, renderer, engine, vision, caches, settings, adapters)


def _startup(model: Any, weights: str, settings: Settings, on_native_kernels: bool) -> Startup:
    """What is remembered of a model. A GPU's checks are quick, and run at every start."""
    folder = settings.startup_cache_dir
    identity = (weights, str(model.dtype), on_native_kernels)
    is_remembered = model.device.type == "cpu" and model.num_parameters() >= _FEWEST_REMEMBERED
    if getattr(model, "_hf_peft_config_loaded", False):  # its adapter is not in the fingerprint
        is_remembered = False
    # The kernels can pass where they were not expected to, so the setting counts by itself.
    memo = Memo.open(folder, *identity, settings.native_kernels) if is_remembered else Memo()
    if not on_native_kernels:
        return Startup(memo)
    if settings.quantization == "none":
        return Startup(memo, needs_native=model.dtype != choose_dtype(settings.dtype, model.device))
    from lmworker.runtime.engines.native.saved_weights import SavedWeights

    saved = SavedWeights(path_for(folder, "weights", *identity)) if is_remembered else None
    return Startup(memo, True, settings.quantization, saved)


def _quantize_on_torch(model: Any, settings: Settings) -> None:
    if model.device.type != "cuda":  # the preflight has said so for that
        log.warning(
            "quantization: lmworker's CPU kernels do not run this model here, so %s saves memory "
            "but is slower than the full weights, which must also fit while it loads",
            settings.quantization,
        )
    quantize(model, settings.quantization)


def _draft_model(
    renderer_name: str, renderer: Renderer, device: torch.device, settings: Settings
) -> Any:
    assert settings.drafter
    files = Checkpoint("drafter", settings.drafter, None, settings.trust_remote_code)
    own_settings = settings.model_copy(update={"renderer": renderer_name, "tokenizer": None})
    _check_vocabularies(renderer, load_renderer(files, own_settings)[1], settings)
    on_native_kernels = cpu_path.is_expected(files.config(), settings)
    return files.model(choose_dtype(settings.dtype, device, on_native_kernels), device)


def _vision_processor(
    files: Checkpoint, renderer: Renderer, settings: Settings
) -> VisionProcessor | None:
    if not (renderer.places_images and settings.max_images):
        return None
    try:
        if not slot_of(renderer):
            raise ValueError("its chat template writes no placeholder for one")
        return VisionProcessor(files.processor(), renderer, settings)
    except Exception as error:
        log.debug("The processor failed", exc_info=True)
        log.warning("This worker reads no images: %s", " ".join(str(error).split())[:300])
        return None


def _check_vocabularies(target: Renderer, drafter: Renderer, settings: Settings) -> None:
    """Models of one family can differ in a few added tokens, which costs a few draft tokens."""
    own = target.vocabulary()
    other = drafter.vocabulary()
    if len(own.items() & other.items()) < 0.99 * len(own):
        raise ConfigError(
            f"{settings.drafter} has another tokenizer than the model", field="drafter"
        )
