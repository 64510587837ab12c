"""The torch engine's side of the store of adapters."""

import functools
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from lmworker.runtime.adapters.config import read_config
from lmworker.runtime.adapters.folder import CONFIG, WEIGHTS, AdapterFiles
from lmworker.runtime.adapters.store import Checked
from lmworker.runtime.adapters.targets import Targets, checksum, plain_name
from lmworker.runtime.adapters.weights import Factors, Lora, read_factors
from lmworker.settings import read_text


class LoraLoader(NamedTuple):
    """Puts adapters on the model's device, in its dtype."""

    targets: Targets
    dtype: torch.dtype
    device: torch.device

    def check(self, files: AdapterFiles) -> Checked:
        """Raise if an adapter does not suit the model."""
        factors = factors_of(files, self.targets)
        size = sum(layer.numbers for layer in factors) * self.dtype.itemsize
        return Checked(size, functools.partial(self._load, files, factors))

    def unload(self, loaded: Lora) -> None:
        """Its memory is freed with the last sequence that has it."""

    def _load(self, files: AdapterFiles, factors: list[Factors]) -> Lora:
        with safe_open(files.folder / WEIGHTS, "pt") as file:

            def read(layer: Factors) -> tuple[torch.Tensor, torch.Tensor]:
                return file.get_tensor(layer.keys[0]), file.get_tensor(layer.keys[1])

            return Lora(factors, read, len(self.targets), self.dtype, self.device)


def factors_of(files: AdapterFiles, targets: Targets) -> list[Factors]:
    """An adapter's layers, or raise."""
    config = read_config(read_text(files.folder / CONFIG))
    return read_factors(files.folder / WEIGHTS, config, targets)


def new_targets(model: Any) -> Targets:
    """No targets yet, but what must be known of a model before a runner changes its weights."""
    targets = Targets()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in model.named_modules():
        if module in ends:
            targets.checksums[plain_name(name)] = checksum(module.weight)
    return targets
