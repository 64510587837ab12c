"""Some texts end to end, with no padding."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lmworker.runtime.encoders.encoding import Text


class Batch:
    """Its arrays have an element for each token, except where they say otherwise."""

    def __init__(self, texts: Sequence[Text], device: torch.device) -> None:
        self.texts = texts
        self.device = device
        self.lengths = np.array([len(text.ids) for text in texts])
        """For each text."""
        self.ends = np.cumsum(self.lengths)
        self.starts = self.ends - self.lengths
        self.ids = np.concatenate([np.asarray(text.ids, np.int64) for text in texts])
        self.positions = np.arange(len(self.ids)) - np.repeat(self.starts, self.lengths)

    @functools.cached_property
    def type_ids(self) -> np.ndarray:
        """Which part of its pair each token is in."""
        types = np.zeros(len(self.ids), np.int64)
        for text, start in zip(self.texts, self.starts, strict=True):
            types[start : start + len(text.type_ids)] = text.type_ids
        return types

    def spans(self) -> list[slice]:
        """Where each text is."""
        return list(itertools.starmap(slice, zip(self.starts, self.ends, strict=True)))

    def tensor(self, values: np.ndarray) -> Tensor:
        """One of its arrays, on the device."""
        return torch.from_numpy(values).to(self.device)


Runner = Callable[[Batch], Tensor]
"""The transformer: it gives the last hidden state, as [tokens, width]."""
