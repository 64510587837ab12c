"""An adapter's weights, checked against the model and laid out for every device's kernels."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import pad

from lmworker.errors import InvalidRequest, Unsupported
from lmworker.runtime.adapters.config import LoraConfig
from lmworker.runtime.adapters.targets import Target, Targets, checksum, plain_name

CHUNK = 16
"""Ranks and outputs are padded with zeros to a multiple of this."""
DOWN, UP, CHUNKS = range(3)
"""The columns of `Lora.table`: the addresses of a layer's two matrices, and its rank / CHUNK."""

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_([AB])|([AB])\.weight)")
_BASE_WEIGHT = re.compile(r"(.+?)(?:\.base_layer)?\.weight")


class Factors(NamedTuple):
    """One layer's two matrices."""

    target: Target
    rank: int
    scaling: float
    keys: tuple[str, str] = ("", "")
    """Their names in the file."""

    @property
    def numbers(self) -> int:
        """How many the layer takes in memory."""
        return _padded(self.rank) * (self.target.inputs + _padded(self.target.outputs))


class Lora:
    """An adapter in memory. A layer gains `x @ down @ up`, and the scaling is in `up`."""

    def __init__(
        self,
        factors: list[Factors],
        read: Callable[[Factors], tuple[Tensor, Tensor]],
        target_count: int,
        dtype: torch.dtype,
        device: Any,
    ) -> None:
        """`read` gives a layer's matrices as PEFT has them: [rank, inputs] and [outputs, rank]."""
        self._numbers = torch.empty(
            sum(each.numbers for each in factors), dtype=dtype, device=device
        )
        self.matrices: dict[int, tuple[Tensor, Tensor]] = {}
        """Each target's down [chunks, inputs, 16] and up [chunks, outputs / 16, 16, 16]."""
        table = torch.zeros(target_count, 3, dtype=torch.int64)
        rooms = self._numbers.split([each.numbers for each in factors])
        for layer, room in zip(factors, rooms, strict=True):
            down, up = _laid_out(layer, *read(layer), dtype)
            own_down = room[: down.numel()].view(down.shape).copy_(down)
            own_up = room[down.numel() :].view(up.shape).copy_(up)
            self.matrices[layer.target.number] = (own_down, own_up)
            row = [own_down.data_ptr(), own_up.data_ptr(), len(down)]
            table[layer.target.number] = torch.tensor(row)
        self.table = table.to(device)
        """[targets, 3]. Kernels find all else from its address, so a step needs only that."""
        self.address = self.table.data_ptr()

    def change(self, target: Target, x: Tensor) -> Tensor | None:
        """What a layer gains for `x` [rows, inputs], or for ids. The kernels must agree."""
        if target.number not in self.matrices:
            return None
        down, up = self.matrices[target.number]
        low = down[:, x.long()] if target.is_embedding else x.to(down.dtype) @ down
        wide = up.transpose(1, 2).flatten(2).flatten(0, 1)  # [rank, outputs]
        return (low.transpose(0, 1).flatten(1) @ wide)[:, : target.outputs]


def read_factors(path: Path, config: LoraConfig, targets: Targets) -> list[Factors]:
    """Every tensor of a file must be one of a target's two matrices. Else this raises."""
    keys_by_layer: dict[str, dict[str, str]] = defaultdict(dict)
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            if found := _FACTOR.fullmatch(key):
                keys_by_layer[found[1]][found[2] or found[3]] = key
            elif not _is_the_models_own(file, key, targets):
                raise Unsupported(
                    f"it replaces {key[:200]!a}, which is no LoRA matrix",
                    hint="merge it into the model instead",
                )
        factors = [_checked(file, *pair, config, targets) for pair in keys_by_layer.items()]
    if not factors:
        raise InvalidRequest("its file has no LoRA matrices")
    if len({each.target for each in factors}) < len(factors):
        raise InvalidRequest("its file has a layer twice")
    return factors


def check_numbers(path: Path, factors: list[Factors]) -> None:
    """Raise unless every matrix has finite floats. `Lora` checks that by itself."""
    with safe_open(path, "pt") as file:
        for layer in factors:
            _check_floats(layer, *map(file.get_tensor, layer.keys))


def _check_floats(layer: Factors, *matrices: Tensor) -> None:
    for key, matrix in zip(layer.keys, matrices, strict=True):
        if not (matrix.is_floating_point() and matrix.isfinite().all()):
            raise InvalidRequest(f"{key} should be finite floats, and in {matrix.dtype} is not")


def _is_the_models_own(file: Any, key: str, targets: Targets) -> bool:
    found = _BASE_WEIGHT.fullmatch(key)
    expected = targets.checksums.get(plain_name(found[1])) if found else None
    return expected is not None and checksum(file.get_tensor(key)) == expected


def _checked(
    file: Any, layer: str, keys: dict[str, str], config: LoraConfig, targets: Targets
) -> Factors:
    target = targets.get(plain_name(layer))
    if target is None:
        raise Unsupported(f"it changes {layer[:200]!a}, which this worker's model cannot adapt")
    if len(keys) < 2:
        raise InvalidRequest(f"its file has only one of the two matrices of {layer}")
    rank = config.rank_of(layer)
    shapes = [file.get_slice(keys[side]).get_shape() for side in "AB"]
    expected = [[rank, target.inputs], [target.outputs, rank]]
    if shapes != expected:
        raise InvalidRequest(
            f"{layer} has the shapes {shapes}, where this model and its rank need {expected}",
            hint="it may have been trained on another model",
        )
    return Factors(target, rank, config.scaling_of(layer), (keys["A"], keys["B"]))


def _laid_out(
    layer: Factors, down: Tensor, up: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each is then read from start to end, one vector of CHUNK at a time."""
    _check_floats(layer, down, up)
    more_ranks = -layer.rank % CHUNK
    down = pad(down.to(dtype), (0, 0, 0, more_ranks))
    up = pad((up.float() * layer.scaling).to(dtype), (0, more_ranks, 0, -len(up) % CHUNK))
    _check_floats(layer, down, up)
    down = down.unflatten(0, (-1, CHUNK)).mT
    up = up.unflatten(1, (-1, CHUNK)).unflatten(0, (-1, CHUNK)).permute(2, 0, 3, 1)
    return down, up


def _padded(size: int) -> int:
    return size + -size % CHUNK
