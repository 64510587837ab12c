"""A model's files, in a folder or on the hub, and what to say when they cannot be had."""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    ProcessorMixin,
)

from lmworker.errors import ConfigError
from lmworker.runtime.model.load_errors import blaming
from lmworker.runtime.vision.llama4_tiles import Llama4Tiles

_FROM_GENERATION_CONFIG = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "no_repeat_ngram_size"),
)
_SCALES = ("weight_scale", "weight_scale_inv", "scales")


class Checkpoint:
    """Every failure names the setting."""

    def __init__(self, setting: str, name: str, revision: str | None, trusted: bool) -> None:
        self.setting = setting
        self._name = name
        self._revision = revision
        self._options = {"revision": revision, "trust_remote_code": trusted}
        with self.explaining():
            self._source, self.folder = self._locate()
        self.is_on_hub = not Path(self._source).is_dir()

    def __str__(self) -> str:
        return f"{self.setting}: {self._name}"

    def file(self, name: str) -> Path | None:
        """Where a file lies, if the model has it."""
        if not self.is_on_hub:
            return path if (path := self.folder / name).is_file() else None
        with self.explaining(), suppress(hub.EntryNotFoundError):
            return Path(hf_hub_download(self._name, name, revision=self._revision))
        return None

    def tokenizer(self) -> Any:
        """Load the tokenizer."""
        with self.explaining():
            tokenizer = AutoTokenizer.from_pretrained(self._source, **self._options)
            # A vision model may keep the template that knows of images with its processor.
            sees = "vision_config" in json.loads((self.folder / "config.json").read_bytes())
            if sees and (own := self.file("chat_template.json")):
                tokenizer.chat_template = json.loads(own.read_bytes())["chat_template"]
            return tokenizer

    def processor(self) -> Any:
        """Load a vision model's processor, with no need of torchvision."""
        options = {"backend": "pil", **self._options}
        config = self.config()
        kind: Any = PROCESSOR_MAPPING.get(type(config), AutoProcessor)
        if config.model_type == "llama4":
            tiles = Llama4Tiles.from_pretrained(self._source, revision=self._revision or "main")
            return kind.from_pretrained(self._source, image_processor=tiles, **self._options)
        if kind is AutoProcessor or "video_processor" not in kind.get_attributes():
            return kind.from_pretrained(self._source, **options)
        return _without_video(kind).from_pretrained(self._source, **options)

    def config(self) -> Any:
        """Load the configuration."""
        with self.explaining():
            return AutoConfig.from_pretrained(self._source, **self._options)

    def model(self, dtype: torch.dtype, device: torch.device, with_vision: bool = False) -> Any:
        """Load the weights straight to a device, so that main memory need not hold them."""
        with self.explaining():
            return self._weights(self._kind(with_vision), dtype, device)

    def encoder(self, kind: Any, dtype: torch.dtype, device: torch.device) -> Any:
        """The same with one of transformers' Auto classes. An embedding has no use for a pooler."""
        return self._weights(kind, dtype, device, may_lack=("pooler.",))

    def _weights(
        self, kind: Any, dtype: torch.dtype, device: torch.device, may_lack: tuple[str, ...] = ()
    ) -> Any:
        options = {"dtype": dtype, "device_map": device, **self._options}
        with self.explaining():
            model, report = kind.from_pretrained(self._source, output_loading_info=True, **options)
            # transformers fills missing weights at random, and such a model answers in nonsense.
            if missing := sorted(k for k in report["missing_keys"] if not k.startswith(may_lack)):
                raise self._fault(f"lacks {len(missing)} weights, such as {missing[0]}")
            if scale := _unread_scale(model, report["unexpected_keys"]):
                raise self._fault(f"has quantized weights, as {scale} shows, and no config for it")
            return model.requires_grad_(False)

    def stored_bytes(self) -> int:
        """The size of the weights' files. None is downloaded."""
        with self.explaining():
            if not self.is_on_hub:
                paths = list(self.folder.glob("model*.safetensors"))
                paths = paths or list(self.folder.glob("pytorch_model*.bin"))
                return sum(path.stat().st_size for path in paths)
            if index := self.file("model.safetensors.index.json"):
                return int(json.loads(index.read_bytes())["metadata"]["total_size"])
        try:
            url = hf_hub_url(self._name, "model.safetensors", revision=self._revision)
            return get_hf_file_metadata(url).size or 0
        except Exception:  # this always asks the hub, and a cached model must load without it
            raise self._fault("does not give the size of its weights") from None

    def parameter_count(self, with_vision: bool) -> int:
        """How many weights it has. None is read or downloaded."""
        return int(self.skeleton(with_vision).num_parameters())

    def skeleton(self, with_vision: bool = False) -> Any:
        """The model on the meta device, where its tensors have shapes and no memory."""
        trusted = self._options["trust_remote_code"]
        with self.explaining(), torch.device("meta"):
            return self._kind(with_vision).from_config(self.config(), trust_remote_code=trusted)

    def explaining(self) -> AbstractContextManager[None]:
        """Blame these files for any failure."""
        return blaming(str(self), self._cause)

    def _kind(self, with_vision: bool) -> Any:
        config = type(self.config())
        sees = config in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        whole = sees and (with_vision or config not in MODEL_FOR_CAUSAL_LM_MAPPING)
        return AutoModelForImageTextToText if whole else AutoModelForCausalLM

    def _locate(self) -> tuple[str, Path]:
        """What to give transformers, and the folder in which the files will lie."""
        folder = Path(self._name).expanduser()
        if folder.is_dir():
            if self._revision:
                raise ConfigError(
                    f"applies to a hub model, and {folder} is a folder", field="revision"
                )
            if not (folder / "config.json").is_file():
                raise ConfigError(f"the folder {folder} has no config.json", field=self.setting)
            return str(folder), folder
        config = hf_hub_download(self._name, "config.json", revision=self._revision)
        return self._name, Path(config).parent

    def _fault(self, cause: str) -> ConfigError:
        return ConfigError(f"{self} {cause}")

    def _cause(self, error: BaseException) -> str:
        for link in (error, error.__cause__):
            match link:
                case torch.OutOfMemoryError():
                    return "does not fit in the device's memory"
                case hub.GatedRepoError():
                    return "is gated; accept its terms on the hub, and set HF_TOKEN"
                case hub.RevisionNotFoundError():
                    return f"has no revision {self._revision!r}"
                case hub.RepositoryNotFoundError() | hub.HFValidationError():
                    return "is not a folder or a model on the hub (a private one needs HF_TOKEN)"
                case hub.LocalEntryNotFoundError():
                    return "is not a folder or cached, and the hub refuses it or is turned off"
        if "trust_remote_code" in str(error):
            return "runs code of its own; read it, then allow it with --trust-remote-code"
        return f"cannot be loaded: {str(error).strip().partition(chr(10))[0]}"


def _unread_scale(model: Any, unexpected_keys: Iterable[str]) -> str | None:
    """A scale in the files that belongs to a weight which the model has taken as it was stored."""
    if getattr(model, "hf_quantizer", None):
        return None
    weights = dict(model.named_parameters())
    for key in sorted(unexpected_keys):
        layer, _, name = key.rpartition(".")
        if name in _SCALES and f"{layer}.weight" in weights:
            return key
    return None


def _without_video(kind: Any) -> Any:
    """transformers' video processors all need torchvision, and no job has a video."""

    class Base(ProcessorMixin):
        def __init__(self, *parts: Any, video_processor: None = None, **others: Any) -> None:
            super().__init__(*parts, **others)  # type: ignore[no-untyped-call]

    class Stills(kind, Base):  # type: ignore[misc]
        @classmethod
        def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
            return super().from_dict({**processor_dict, "video_processor": None}, **kwargs)

        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in kind.get_attributes() if name != "video_processor"]

    return Stills


def end_ids(generation_config: Any) -> frozenset[int]:
    """The tokens that end an answer, by a model's own config."""
    configured = generation_config.eos_token_id
    listed = configured if isinstance(configured, list) else [configured]
    return frozenset(token for token in listed if token is not None)


def sampling_defaults(generation_config: Any) -> dict[str, Any]:
    """The sampling fields that a model's own config sets."""
    values = {name: getattr(generation_config, name, None) for name in _FROM_GENERATION_CONFIG}
    if generation_config.do_sample is False:
        values["temperature"] = 0.0
    return {name: value for name, value in values.items() if value is not None}
