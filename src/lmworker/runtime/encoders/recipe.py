"""What a checkpoint says about its use as an encoder, in sentence-transformers' files."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from transformers import MODEL_FOR_MASKED_LM_MAPPING

from lmworker.errors import ConfigError
from lmworker.runtime.model.checkpoint import Checkpoint
from lmworker.settings import Settings

Kind = Literal["embedding", "reranker"]

_OLD_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_NOT_HONOURED = ("query_length", "document_length", "query_expansion", "processing_kwargs")
_TASKS = ("feature-extraction", "sequence-classification")


class Layer(NamedTuple):
    """A module after the pooling."""

    kind: str
    folder: str
    config: dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """All that lies between a text and its vector or score, apart from the transformer."""

    kind: Kind
    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    layers: tuple[Layer, ...] = ()
    dimensions: int | None = None
    """The vectors are cut to this many numbers."""
    activation: str | None = None
    """The class in torch that turns a pair's logit into its score."""


def find_encoder(settings: Settings) -> tuple[Checkpoint, Kind] | None:
    """The model's files and its kind, if it is an encoder. Only the torch engine runs those."""
    if settings.engine not in ("auto", "torch") or settings.engine_url or settings.is_gguf:
        return None
    with suppress(ConfigError):  # an outside engine may read what transformers cannot
        files = Checkpoint("model", settings.model, settings.revision, settings.trust_remote_code)
        if kind := _kind_of(files):
            return files, kind
    return None


def _kind_of(files: Checkpoint) -> Kind | None:
    """None for a model that generates."""
    config = _read(files, "config.json")
    classes = [str(name) for name in config.get("architectures") or ()]
    if any(name.endswith("ForSequenceClassification") for name in classes):
        return "reranker"
    if files.file("modules.json"):
        return "embedding"
    if not classes or config.get("is_decoder") or any(c.endswith(_GENERATES) for c in classes):
        return None
    return "embedding" if type(files.config()) in MODEL_FOR_MASKED_LM_MAPPING else None


def read_recipe(files: Checkpoint, kind: Kind) -> Recipe:
    """Raises `ConfigError` for whatever would make our results differ from the makers'."""
    transformer = _read(files, "sentence_bert_config.json")
    usage = _read(files, "config_sentence_transformers.json")
    _check_transformer(files, transformer)
    common: dict[str, Any] = {
        "max_length": transformer.get("max_seq_length"),
        "lower_case": bool(transformer.get("do_lower_case")),
        "prompts": {name: text or "" for name, text in (usage.get("prompts") or {}).items()},
        "default_prompt": usage.get("default_prompt_name"),
    }
    layers = _layers(files)
    if kind == "reranker":
        if layers:
            raise _refusal(files, f"the module {layers[0].kind} after a classifier")
        return Recipe(kind, activation=_activation(files, usage), **common)
    if not files.file("modules.json"):
        return Recipe(kind, **common)

    if not layers or layers[0].kind != "Pooling":
        raise _refusal(files, f"the module {layers[0].kind}" if layers else "no pooling")
    pooling, *others = layers
    for layer in others:
        if layer.kind not in ("Dense", "Normalize"):
            raise _refusal(files, f"the module {layer.kind}")
    return Recipe(
        kind,
        pooling=_pooling_modes(files, pooling.config),
        pools_prompt=pooling.config.get("include_prompt", True),
        layers=tuple(others),
        dimensions=usage.get("truncate_dim"),
        **common,
    )


def _check_transformer(files: Checkpoint, config: dict[str, Any]) -> None:
    for name in _NOT_HONOURED:
        if config.get(name):
            raise _refusal(files, name)
    if (task := config.get("transformer_task", _TASKS[0])) not in _TASKS:
        raise _refusal(files, f"the transformer_task {task}")
    if "message" in (config.get("modality_config") or ()):
        raise _refusal(files, "a chat template around its texts")


def _layers(files: Checkpoint) -> list[Layer]:
    """The modules that follow the transformer."""
    listed = _read(files, "modules.json") or [{"type": "Transformer", "path": ""}]
    with files.explaining():
        modules = [(each["type"].rpartition(".")[2], each["path"]) for each in listed]
    if modules[0] != ("Transformer", ""):
        raise _refusal(files, f"a first module {modules[0][0]} in the folder {modules[0][1]!r}")
    return [Layer(kind, path, _read(files, f"{path}/config.json")) for kind, path in modules[1:]]


def _pooling_modes(files: Checkpoint, config: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for flag, mode in _OLD_POOLING_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if unknown := set(modes) - set(_OLD_POOLING_FLAGS.values()):
        raise _refusal(files, f"the pooling mode {min(unknown)}")
    return modes


def _activation(files: Checkpoint, usage: dict[str, Any]) -> str:
    config = _read(files, "config.json")
    return str(
        usage.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )


def _read(files: Checkpoint, name: str) -> Any:
    path = files.file(name)
    with files.explaining():
        return json.loads(path.read_bytes()) if path else {}


def _refusal(files: Checkpoint, what: str) -> ConfigError:
    return ConfigError(f"{files} has {what}, which lmworker cannot run")
