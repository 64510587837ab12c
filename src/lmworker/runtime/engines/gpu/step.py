"""One forward pass's attention and states, on the Triton kernels."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from lmworker.runtime.adapters.targets import Target
from lmworker.runtime.engines.batched.pool import Pool
from lmworker.runtime.engines.batched.runner import PictureRows
from lmworker.runtime.engines.gpu.inputs import TritonBatch
from lmworker.runtime.engines.gpu.kernels.attention import Context, Partials, attend
from lmworker.runtime.engines.gpu.kernels.lora import add_products
from lmworker.runtime.engines.stock.attention import StateGroup


class TritonStep:
    """The GPU's `PackedStep`. It never reads a tensor, so a graph can hold it."""

    def __init__(self, batch: TritonBatch, pool: Pool, pictures: PictureRows | None = None) -> None:
        self.batch = batch
        self.pool = pool
        self.ids = batch.ids
        self.positions = batch.positions
        self.rope_positions = batch.rope_positions
        self.wanted = batch.wanted
        self._partials: dict[tuple[int, int], Partials] = {}
        self._lookahead = None
        self._full_layers_look_ahead = pictures is not None and pictures.full_layers_look_ahead
        if pictures is not None and pictures.lookahead is not None:
            of_rows = pictures.lookahead.to(pool.device, torch.int32)
            self._lookahead = of_rows[(-1 - self.ids).clamp_min(0)] * (self.ids < 0)

    @property
    def is_long(self) -> Tensor:
        """Which tokens have LongRoPE's second set of frequencies."""
        return self.batch.is_long.bool()

    @functools.cached_property
    def state_groups(self) -> list[StateGroup]:
        """The spans by length, for a stock mixer. In a padded step, all must be of one token."""
        groups = []
        first = 0
        for length, count in self.batch.shape.span_groups:
            rows, _, sources, targets = self.batch.spans[first : first + count].long().unbind(1)
            steps = torch.arange(length, device=self.pool.device)
            groups.append(StateGroup(rows[:, None] + steps, sources, targets))
            first += count
        return groups

    def adapt(
        self, out: Tensor, x: Tensor, targets: Sequence[Target], is_head: bool = False
    ) -> None:
        """One kernel, whichever adapters the step has."""
        blocks = self.batch.adapter_blocks[is_head]
        if len(blocks):
            add_products(out, x, targets, blocks)

    def slots(self, index: int) -> Tensor:
        """Where an attention layer stores each token's keys and values."""
        return self.batch.window_slots if self.pool.is_windowed(index) else self.batch.slots

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """One attention layer. Tensors are [tokens, heads, width]."""
        if self.pool.layout.attention[index].shares is None:
            keys, values = self.pool.layers[index]
            keys[self.slots(index)] = key
            values[self.slots(index)] = value
        return self.read(index, query.contiguous())

    def read(self, index: int, query: Tensor) -> Tensor:
        """Attention over a layer that holds this step's keys and values already."""
        batch = self.batch
        layer = self.pool.layout.attention[index]
        keys, values = self.pool.layers[index]
        pages = batch.lists.window_entries if layer.window else batch.lists.entries
        looks_ahead = layer.window or self._full_layers_look_ahead
        context = Context(keys, values, pages, self._lookahead if looks_ahead else None)
        output = query.new_empty(len(query), layer.heads, layer.value_width)
        if narrow_tokens := batch.shape.narrow_tokens:
            kind = (layer.heads, layer.value_width)
            if kind not in self._partials:
                self._partials[kind] = Partials.new(narrow_tokens, query, values)
            attend(output, query, layer, context, batch.narrow, self._partials[kind])
        # This comes second, as the merge of a padded step writes zeros to every other row.
        if batch.shape.wide_blocks:
            attend(output, query, layer, context, batch.wide, None)
        return output
