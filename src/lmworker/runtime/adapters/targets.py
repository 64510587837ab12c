"""The layers of a model that an adapter can change."""

import re
import zlib
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

_WRAPPERS = re.compile(r"^(base_model\.|model\.|language_model\.|transformer\.)+")


class Target(NamedTuple):
    """A linear layer, or an embedding table, whose `inputs` are then the ids."""

    number: int
    """Its row in every adapter's table."""
    inputs: int
    outputs: int
    is_embedding: bool = False


class Targets(dict[str, Target]):
    """By `plain_name`. A runner adds those that it can adapt, as it is built."""

    def __init__(self) -> None:
        super().__init__()
        self.checksums: dict[str, int] = {}
        """Of the head's and the embedding's own weights, which PEFT saves beside its own."""

    def add(self, name: str, inputs: int, outputs: int, is_embedding: bool = False) -> Target:
        """Adding a layer again changes nothing."""
        return self.setdefault(plain_name(name), Target(len(self), inputs, outputs, is_embedding))


def plain_name(name: str) -> str:
    """A layer's name without what wraps the language model, such as PEFT or a vision model."""
    return _WRAPPERS.sub("", name)


def checksum(weight: "Tensor") -> int:
    """The same for weights that differ only in having been widened from bfloat16."""
    import torch

    total = 0
    for rows in weight.detach().split(4096):
        total = zlib.crc32(
            rows.to("cpu", torch.bfloat16).contiguous().view(torch.int16).numpy().data, total
        )
    return total
