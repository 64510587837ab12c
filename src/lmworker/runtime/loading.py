"""From settings to a runtime: the one load of a worker's life."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmworker.errors import ConfigError
from lmworker.runtime.devices import choose_device, choose_dtype
from lmworker.runtime.engines.choice import build_engine
from lmworker.runtime.fingerprint import fingerprint
from lmworker.runtime.renderers.hf import HFRenderer
from lmworker.runtime.runtime import ModelFacts, Runtime
from lmworker.settings import Settings, read_text

log = logging.getLogger(__name__)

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
    device = choose_device(settings.device)
    dtype = choose_dtype(settings.dtype, device)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    template = read_text(settings.chat_template) if settings.chat_template else None
    with _explaining(settings):
        source, folder = _locate(settings)
        where = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
        tokenizer = AutoTokenizer.from_pretrained(source, **where)
        renderer = HFRenderer(tokenizer, template)
        model = _load_model(source, dtype, where).to(device)
    vocab_size = model.get_input_embeddings().num_embeddings
    facts = ModelFacts(
        name=settings.model,
        fingerprint=fingerprint(folder, tokenizer.get_vocab()),
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        vocab_size=vocab_size,
        end_ids=_end_ids(model.generation_config.eos_token_id, tokenizer.eos_token_id),
        sampling_defaults=_sampling_defaults(model.generation_config),
    )
    sample_ids = [token % vocab_size for token in renderer.encode(_SAMPLE_TEXT, True)]
    if not sample_ids:
        raise ConfigError(f"model: {settings.model} has no tokenizer files")
    return Runtime(facts, renderer, build_engine(model, sample_ids * 24, settings))


def _locate(settings: Settings) -> tuple[str, Path]:
    """What to give transformers, and the folder in which the files will lie."""
    folder = Path(settings.model).expanduser()
    if folder.is_dir():
        if settings.revision:
            raise ConfigError(f"revision: applies to a hub model, and {folder} is a folder")
        if not (folder / "config.json").is_file():
            raise ConfigError(f"model: the folder {folder} has no config.json")
        return str(folder), folder
    config = hf_hub_download(settings.model, "config.json", revision=settings.revision)
    return settings.model, Path(config).parent


def _load_model(source: str, dtype: torch.dtype, where: dict[str, Any]) -> Any:
    load: Any = AutoModelForCausalLM.from_pretrained
    model, report = load(source, dtype=dtype, output_loading_info=True, **where)
    # transformers fills missing weights at random, and such a model answers in nonsense.
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(f"model: {source} lacks {len(missing)} weights, such as {missing[0]}")
    return model.requires_grad_(False)


@contextmanager
def _explaining(settings: Settings) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        log.debug("The load failed", exc_info=True)
        raise ConfigError(f"model: {settings.model} {_cause(error, settings)}") from None


def _cause(error: BaseException, settings: Settings) -> str:
    for link in (error, error.__cause__):
        match link:
            case hub.GatedRepoError():
                return "is gated; accept its terms on the hub, and set HF_TOKEN"
            case hub.RevisionNotFoundError():
                return f"has no revision {settings.revision!r}"
            case hub.RepositoryNotFoundError() | hub.HFValidationError():
                return "is not a folder or a model on the hub (a private one needs HF_TOKEN)"
            case hub.LocalEntryNotFoundError():
                return "is not a folder or in the cache, and the hub refuses it or is out of reach"
    if "trust_remote_code" in str(error):
        return "runs code of its own; read it, then allow it with --trust-remote-code"
    return f"cannot be loaded: {str(error).strip().partition(chr(10))[0]}"


def _end_ids(configured: int | list[int] | None, own: int | None) -> frozenset[int]:
    listed = configured if isinstance(configured, list) else [configured]
    return frozenset(token for token in (*listed, own) if token is not None)


def _sampling_defaults(config: Any) -> dict[str, Any]:
    values = {name: getattr(config, name, None) for name in _FROM_GENERATION_CONFIG}
    if config.do_sample is False:
        values["temperature"] = 0.0
    return {name: value for name, value in values.items() if value is not None}
