"""From settings to a runtime: the one load of a worker's life."""

import gc
from typing import Any

import torch

from lmworker.errors import ConfigError
from lmworker.runtime.checkpoint import Checkpoint
from lmworker.runtime.devices import choose_device, choose_dtype
from lmworker.runtime.engines.choice import build_engine
from lmworker.runtime.engines.int8 import quantize
from lmworker.runtime.fingerprint import fingerprint
from lmworker.runtime.renderers.hf import HFRenderer
from lmworker.runtime.runtime import ModelFacts, Runtime
from lmworker.settings import Settings, read_text

_FROM_GENERATION_CONFIG = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "no_repeat_ngram_size"),
)
_SAMPLE_TEXT = (
    "The ferry left at six, and by noon the island was in sight. We counted four boats, "
    "two gulls and one lighthouse before the rain came in from the west."
)


def load(settings: Settings) -> Runtime:
    """Load the model, or raise a `ConfigError` that says what to change."""
    runtime = _load(settings)
    gc.collect()  # a runner may have copied the weights, and modules refer to each other
    return runtime


def _load(settings: Settings) -> Runtime:
    device = choose_device(settings.device)
    dtype = choose_dtype(settings.dtype, device)
    if settings.drafter and not settings.speculation:
        raise ConfigError("drafter: has no use while speculation is off")
    if settings.threads:
        torch.set_num_threads(settings.threads)
    template = read_text(settings.chat_template) if settings.chat_template else None
    files = Checkpoint("model", settings.model, settings.revision, settings.trust_remote_code)
    tokenizer = files.tokenizer()
    with files.explaining():
        renderer = HFRenderer(tokenizer, template)
    model, draft_model = files.model(dtype, device), None
    if settings.drafter:
        drafts = Checkpoint("drafter", settings.drafter, None, settings.trust_remote_code)
        _check_vocabularies(tokenizer.get_vocab(), drafts.tokenizer().get_vocab(), settings)
        draft_model = drafts.model(dtype, device)
    weights = fingerprint(files.folder, tokenizer.get_vocab())
    if settings.quantization == "int8":
        quantize(model)
        weights += "-int8"
    vocab_size = model.get_input_embeddings().num_embeddings
    facts = ModelFacts(
        name=settings.model,
        fingerprint=weights,
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        vocab_size=vocab_size,
        end_ids=_end_ids(model.generation_config.eos_token_id, tokenizer.eos_token_id),
        sampling_defaults=_sampling_defaults(model.generation_config),
    )
    sample_ids = [token % vocab_size for token in renderer.encode(_SAMPLE_TEXT, True)]
    if not sample_ids:
        raise ConfigError(f"model: {settings.model} has no tokenizer files")
    engine = build_engine(model, draft_model, sample_ids * 32, settings)
    engine.features["int8_weights"] = settings.quantization == "int8"
    return Runtime(facts, renderer, engine)


def _check_vocabularies(own: dict[str, int], other: dict[str, int], settings: Settings) -> None:
    """Models of one family can differ in a few added tokens, which costs only a few guesses."""
    if len(own.items() & other.items()) < 0.99 * len(own):
        raise ConfigError(f"drafter: {settings.drafter} has another tokenizer than the model")


def _end_ids(configured: int | list[int] | None, own: int | None) -> frozenset[int]:
    listed = configured if isinstance(configured, list) else [configured]
    return frozenset(token for token in (*listed, own) if token is not None)


def _sampling_defaults(config: Any) -> dict[str, Any]:
    values = {name: getattr(config, name, None) for name in _FROM_GENERATION_CONFIG}
    if config.do_sample is False:
        values["temperature"] = 0.0
    return {name: value for name, value in values.items() if value is not None}
