"""From a text's hidden states to its vector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, normalize

from lmworker.errors import ConfigError, EngineError, Error
from lmworker.protocol.encodings import pack
from lmworker.runtime.encoders.batch import Batch
from lmworker.runtime.encoders.recipe import Layer, Recipe
from lmworker.runtime.model.checkpoint import Checkpoint


class Pooler:
    """It computes in float32, whatever the transformer's dtype."""

    def __init__(self, files: Checkpoint, recipe: Recipe, device: torch.device) -> None:
        self._recipe = recipe
        self._layers = [
            _Dense(files, layer, device) if layer.kind == "Dense" else normalize
            for layer in recipe.layers
        ]
        self._normalizes = bool(recipe.layers) and recipe.layers[-1].kind == "Normalize"
        if self._normalizes:  # that is left until the request has had its say
            self._layers.pop()

    def vectors(self, batch: Batch, hidden: Tensor) -> Tensor:
        """[texts, dimensions], as the checkpoint makes them before any last normalisation."""
        hidden = hidden.float()
        vectors = torch.cat([_pool(mode, batch, hidden) for mode in self._recipe.pooling], 1)
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors[:, : self._recipe.dimensions]

    def __call__(
        self, batch: Batch, hidden: Tensor, requests: Sequence[Mapping[str, Any]]
    ) -> list[str | Error]:
        """Each text's vector, packed, as its request wants it."""
        vectors = self.vectors(batch, hidden).cpu().numpy()
        return [self._finished(*pair) for pair in zip(vectors, requests, strict=True)]

    def _finished(self, vector: np.ndarray, request: Mapping[str, Any]) -> str | Error:
        vector = vector[: request.get("dimensions")]
        length = math.sqrt(vector @ vector)
        if not math.isfinite(length):
            return not_a_number()
        if length and request.get("normalize", self._normalizes):
            vector = vector / length
        return pack(vector.tobytes())


def not_a_number() -> Error:
    """The error for an output that has overflowed."""
    return EngineError("the model's output is not a number", hint="try another dtype")


def activation_named(name: str, files: Checkpoint) -> torch.nn.Module:
    """A checkpoint names a class by its path. Only torch's are looked up, and none is imported."""
    kind = getattr(torch.nn, name.rpartition(".")[2], None)
    if not (name.startswith("torch.") and isinstance(kind, type)):
        raise ConfigError(f"{files} has the activation {name}, which is not one of torch's")
    with files.explaining():
        module: torch.nn.Module = kind()
        return module


def _pool(mode: str, batch: Batch, hidden: Tensor) -> Tensor:
    unpooled = np.array([text.unpooled for text in batch.texts])
    if mode == "cls":
        return hidden[batch.tensor(batch.starts + unpooled)]
    if mode == "lasttoken":
        return hidden[batch.tensor(batch.ends - 1)]
    counts = batch.positions >= np.repeat(unpooled, batch.lengths)
    lengths = batch.tensor(batch.lengths)
    if mode == "max":
        candidates = hidden.masked_fill(batch.tensor(~counts)[:, None], -math.inf)
        return torch.segment_reduce(candidates, "max", lengths=lengths)
    weights = counts * (batch.positions + 1 if mode == "weightedmean" else 1)
    totals = np.add.reduceat(weights, batch.starts)
    divisors = np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals
    shares = batch.tensor((weights / np.repeat(divisors, batch.lengths)).astype(np.float32))
    places = torch.arange(len(hidden), device=hidden.device)
    starts = batch.tensor(batch.starts)
    return torch.nn.functional.embedding_bag(
        places, hidden, starts, mode="sum", per_sample_weights=shares
    )


class _Dense:
    def __init__(self, files: Checkpoint, layer: Layer, device: torch.device) -> None:
        config = layer.config
        names = (config.get("module_input_name"), config.get("module_output_name"))
        if config.get("use_residual") or set(names) - {None, "sentence_embedding"}:
            raise ConfigError(f"{files} has a kind of Dense module that lmworker cannot run")
        with files.explaining():
            if path := files.file(f"{layer.folder}/model.safetensors"):
                weights = load_file(path)
            elif path := files.file(f"{layer.folder}/pytorch_model.bin"):
                weights = torch.load(path, "cpu", weights_only=True)
            else:
                raise ConfigError(f"{files} has no weights in {layer.folder}")
            own = {name: weight.to(device, torch.float32) for name, weight in weights.items()}
            self._weight = own["linear.weight"]
        self._bias = own.get("linear.bias")
        name = config.get("activation_function", "torch.nn.Tanh")
        self._activation = activation_named(name, files)

    def __call__(self, vectors: Tensor) -> Tensor:
        result: Tensor = self._activation(linear(vectors, self._weight, self._bias))
        return result
