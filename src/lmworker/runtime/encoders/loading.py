"""From settings to the runtime of an embedding model or a cross-encoder."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from lmworker.errors import ConfigError, Error
from lmworker.runtime.devices import choose_device, choose_dtype, keep_within, room_in_share
from lmworker.runtime.encoders.batch import Batch
from lmworker.runtime.encoders.encoding import Text
from lmworker.runtime.encoders.engine import EncoderEngine
from lmworker.runtime.encoders.pooling import Pooler
from lmworker.runtime.encoders.recipe import Kind, Recipe, read_recipe
from lmworker.runtime.encoders.runners import choose_runner, is_faster_on_amx, may_be_native
from lmworker.runtime.encoders.runtime import EncoderRuntime
from lmworker.runtime.encoders.scoring import Scorer
from lmworker.runtime.encoders.stock import first_position
from lmworker.runtime.encoders.texts import TextReader
from lmworker.runtime.model.checkpoint import Checkpoint
from lmworker.runtime.model.fingerprint import fingerprint
from lmworker.runtime.model.info import ModelInfo
from lmworker.settings import Settings

_ONLY_FOR_GENERATION = (
    *("drafter", "chat_template", "renderer", "tokenizer", "kv_cache_tokens", "gpus_per_worker"),
    "adapter_dir",
    *(name for name in Settings.model_fields if name.startswith("engine_")),
)
_SAMPLES = [
    "The ferry left at six.",
    "By noon the island was in sight, and we counted four boats, two gulls and one lighthouse.",
    "Then the rain came in from the west.",
]
_JOBS_AT_ONCE = 256
_STEP_TOKENS = {"cpu": 1024, "cuda": 16_384, "mps": 4096}
_NATIVE_STEP_TOKENS = 256
"""The CPU's own kernels cost little for each step, so a query need not wait for a long one."""


def load_encoder(files: Checkpoint, kind: Kind, settings: Settings) -> EncoderRuntime:
    """Load the model, or raise a `ConfigError` that says what to change."""
    if unread := settings.changed(*_ONLY_FOR_GENERATION):
        raise ConfigError(f"has no use with {files}, which does not generate", field=min(unread))
    recipe = read_recipe(files, kind)
    device = choose_device(settings.device)
    keep_within(device, settings.memory_share)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    is_native = may_be_native(files.config(), device, settings)
    dtype = _dtype(kind, device, is_native, settings)
    is_native = is_native and not is_faster_on_amx(dtype, settings)
    auto = AutoModelForSequenceClassification if kind == "reranker" else AutoModel
    # The CPU's kernels narrow only the matrices, which they copy.
    model = files.encoder(auto, torch.float32 if is_native else dtype, device)
    body = model.base_model
    tokenizer = files.tokenizer()
    reader = TextReader(tokenizer, recipe, _max_length(recipe, tokenizer, body, settings))
    texts = {"query": "Boats", "documents": _SAMPLES} if kind == "reranker" else {"input": _SAMPLES}
    samples = reader.read({**texts, "truncate": True})
    weights = fingerprint(files.folder, tokenizer.get_vocab(), settings.startup_cache_dir)

    with torch.no_grad(), files.explaining():
        has_types = "token_type_ids" in tokenizer.model_input_names
        runner, features = choose_runner(body, has_types, samples, dtype, settings)
        head = Scorer(files, recipe, model) if kind == "reranker" else Pooler(files, recipe, device)
        batch = Batch(samples, device)
        dimensions = (
            len(head.vectors(batch, runner(batch))[0]) if isinstance(head, Pooler) else None
        )

    @torch.no_grad()
    def forward(
        texts: Sequence[Text], requests: Sequence[Mapping[str, Any]]
    ) -> Sequence[str | float | Error]:
        batch = Batch(texts, device)
        return head(batch, runner(batch), requests)

    capacity = settings.max_jobs or _JOBS_AT_ONCE
    usual_tokens = (
        _NATIVE_STEP_TOKENS if "native_kernels" in features else _STEP_TOKENS[device.type]
    )
    step_tokens = settings.step_tokens or usual_tokens
    engine = EncoderEngine(forward, reader.max_length, capacity, step_tokens)
    engine.features |= features
    info = ModelInfo(
        name=settings.model,
        fingerprint=weights + f"-{settings.quantization}".removesuffix("-none"),
        device=str(device),
        dtype=str(dtype if "native_kernels" in features else body.dtype).removeprefix("torch."),
        vocab_size=len(tokenizer),
        end_ids=frozenset(),
    )
    del model, body
    gc.collect()  # the CPU's kernels have their own copy of the weights
    room_in_share(device, settings.memory_share)
    return EncoderRuntime(info, recipe, reader, engine, dimensions, settings)


def _dtype(kind: Kind, device: torch.device, is_native: bool, settings: Settings) -> torch.dtype:
    """Vectors stand rounding well. A ranking does not, since two scores can be very close."""
    if settings.dtype != "auto":
        return choose_dtype(settings.dtype, device)
    if device.type != "cpu":
        return choose_dtype("auto", device) if kind == "embedding" else torch.float32
    may_round = kind == "embedding" or settings.quantization != "none"
    return torch.bfloat16 if is_native and may_round else torch.float32


def _max_length(recipe: Recipe, tokenizer: Any, body: Any, settings: Settings) -> int:
    positions = getattr(body.config, "max_position_embeddings", -1)
    limits = [positions - first_position(body)] if positions > 0 else []
    if settings.max_context and limits and settings.max_context > limits[0]:
        raise ConfigError(f"this model has only {limits[0]} positions", field="max_context")
    return int(
        min([settings.max_context or recipe.max_length or tokenizer.model_max_length, *limits])
    )
