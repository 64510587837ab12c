"""A GGUF file as a model's files: it has the tokenizer and the chat template too."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import TokenizersBackend
from transformers.integrations.gguf.reader import read_gguf_metadata

from lmworker.errors import ConfigError

log = logging.getLogger(__name__)

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


class GgufFile:
    """A path, or `OWNER/REPOSITORY/FILE.gguf` on the hub."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self.path = name, Path(name).expanduser()
        if not self.path.is_file():
            self.path = self._download(revision)
        elif revision:
            raise ConfigError(f"revision: applies to a hub model, and {name} is a file")
        with self.explaining():
            self._metadata, _ = read_gguf_metadata(str(self.path), ["tokenizer.ggml.tokens"])
            self.vocab_size = len(self._metadata["tokenizer.ggml.tokens"])
            own = self._metadata["general.architecture"]
            self.context_length: int = self._metadata[f"{own}.context_length"]
            self.width: int = self._metadata[f"{own}.embedding_length"]

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What the model's makers recommend."""
        found = {ours: self._metadata.get(f"general.sampling.{n}") for n, ours in _SAMPLING.items()}
        return {name: value for name, value in found.items() if value is not None}

    def file(self, name: str) -> Path | None:
        """It has no other."""
        return None

    def tokenizer(self) -> Any:
        """The file's vocabulary, as transformers rebuilds it."""
        # It would prefer any tokenizer.json that lies beside the file, and lose the template.
        with tempfile.TemporaryDirectory() as alone:
            Path(alone, "model.gguf").symlink_to(self.path.resolve())
            return TokenizersBackend.from_pretrained(alone, gguf_file="model.gguf")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Blame this file for any failure."""
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:
            log.debug("The load failed", exc_info=True)
            raise ConfigError(f"model: {self._name} cannot be read as GGUF: {error}") from None

    def _download(self, revision: str | None) -> Path:
        parts = self._name.split("/", 2)
        cause = "a hub file is OWNER/REPOSITORY/FILE.gguf"
        if len(parts) == 3 and parts[0][:1].isalnum():
            try:
                return Path(hf_hub_download("/".join(parts[:2]), parts[2], revision=revision))
            except Exception as error:
                cause = f"the hub does not give it ({type(error).__name__})"
        raise ConfigError(f"model: {self._name} is not a file, and {cause}")
