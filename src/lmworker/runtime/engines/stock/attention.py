"""A packed step in plain torch: attention over the pool's pages, and who has which state."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lmworker.runtime.adapters.targets import Target
from lmworker.runtime.engines.batched.layout import AttentionLayer
from lmworker.runtime.engines.batched.pool import Pool, slots_of
from lmworker.runtime.engines.batched.runner import PictureRows
from lmworker.runtime.engines.batched.sequence import Span, rows_by_adapter

_MAX_SCORES = 2**27
"""For one call of SDPA. Late in a long prompt, a whole chunk's mask would take gigabytes."""


class StateGroup(NamedTuple):
    """Spans of one length, which a recurrent layer takes as a batch."""

    rows: Tensor  # [spans, tokens]: indices among the step's tokens
    sources: Tensor  # [spans]: the slots to start from
    targets: Tensor  # [spans]: the slots to end in


class _Group(NamedTuple):
    """Spans that SDPA serves together."""

    rows: Tensor  # [spans, queries]: indices among the step's tokens
    slots: Tensor  # [spans, keys]
    key_positions: Tensor  # [spans, keys]


class _Plan(NamedTuple):
    """What all the layers with one window have in common."""

    new_slots: Tensor  # [tokens]
    groups: list[_Group]


class PackedStep:
    """One forward pass over spans that lie end to end."""

    def __init__(self, spans: list[Span], pool: Pool, pictures: PictureRows | None = None) -> None:
        self._spans = spans
        self.pool = pool
        lengths = [len(span.ids) for span in spans]
        self._offsets = [0, *itertools.accumulate(lengths)]
        self._plans: dict[int | None, _Plan] = {}
        self.ids = self._tensor([token for span in spans for token in span.ids])
        self.positions = self._tensor([at for span in spans for at in range(span.start, span.end)])
        self.rope_positions = self._tensor([at for span in spans for at in span.rope_positions])
        self.is_long = self._tensor(np.repeat([span.sequence.is_long for span in spans], lengths))
        ends = zip(spans, self._offsets[1:], strict=True)
        wanted = [row for span, end in ends for row in range(end - span.outputs, end)]
        self.wanted = self._tensor(wanted or [0])
        """The rows that need logits. A model cannot be asked for none."""
        self.state_groups = self._state_groups() if pool.states else []
        self._horizons = self.positions
        """The last position that each token sees, in the layers that look ahead."""
        self._full_layers_look_ahead = pictures is not None and pictures.full_layers_look_ahead
        if pictures is not None and pictures.lookahead is not None:
            lookahead = pictures.lookahead.to(self.positions)[(-1 - self.ids).clamp_min(0)]
            self._horizons = self.positions + torch.where(self.ids < 0, lookahead, 0)

    def adapt(
        self, out: Tensor, x: Tensor, targets: Sequence[Target], is_head: bool = False
    ) -> None:
        """Two thin products for each adapter."""
        for adapter, rows in self._adapter_rows[is_head].items():
            first = 0
            for target in targets:
                if (change := adapter.change(target, x[rows])) is not None:
                    out[:, first : first + target.outputs].index_add_(0, rows, change.to(out.dtype))
                first += target.outputs

    @functools.cached_property
    def _adapter_rows(self) -> list[dict[Any, Tensor]]:
        kinds = rows_by_adapter(self._spans)
        return [{adapter: self._tensor(rows) for adapter, rows in kind.items()} for kind in kinds]

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """One attention layer. Tensors are [tokens, heads, width]."""
        layer = self.pool.layout.attention[index]
        keys, values = self.pool.layers[index]
        if layer.window not in self._plans:
            self._plans[layer.window] = self._plan(layer.window, self.pool.is_windowed(index))
        plan = self._plans[layer.window]
        if layer.shares is None:
            keys[plan.new_slots] = key
            values[plan.new_slots] = value
        output = query.new_empty(len(query), layer.heads, layer.value_width)
        looks_ahead = layer.window or self._full_layers_look_ahead
        horizons = self._horizons if looks_ahead else self.positions
        for group in plan.groups:
            k = _gather(keys, group.slots)
            v = _gather(values, group.slots)
            size = max(1, _MAX_SCORES // (layer.heads * group.slots.numel()))
            for rows in group.rows.split(size, 1):
                visible = _visible(layer, self.positions[rows], horizons[rows], group.key_positions)
                output[rows] = _attention(layer, _gather(query, rows), k, v, visible)
        return output

    def _plan(self, window: int | None, is_windowed: bool) -> _Plan:
        """Group spans of like length, so that padding at most doubles the work."""
        slots = []
        alike: dict[tuple[int, int], list[int]] = {}
        for index, span in enumerate(self._spans):
            pages = span.sequence.window_pages if is_windowed else span.sequence.pages
            slots.append(slots_of(pages)[: span.end])
            seen = min(span.end, window or span.end)
            alike.setdefault((len(span.ids), max(seen, 64).bit_length()), []).append(index)
        new = [own[span.start :] for span, own in zip(self._spans, slots, strict=True)]
        groups = [self._group(members, window, slots) for members in alike.values()]
        return _Plan(self._tensor(np.concatenate(new)), groups)

    def _group(
        self, members: list[int], window: int | None, slots: list[NDArray[np.int64]]
    ) -> _Group:
        length = len(self._spans[members[0]].ids)
        starts = np.array([self._spans[index].start for index in members])
        firsts = np.maximum(starts - window + 1, 0) if window else np.zeros_like(starts)
        positions = firsts[:, None] + np.arange((starts - firsts).max() + length)
        # Padding repeats the span's own last slot. Any other could hold NaN, which no mask hides.
        seen = [slots[i].take(row, mode="clip") for i, row in zip(members, positions, strict=True)]
        return _Group(
            rows=self._rows(members),
            slots=self._tensor(np.stack(seen)),
            key_positions=self._tensor(positions),
        )

    def _state_groups(self) -> list[StateGroup]:
        by_length: dict[int, list[int]] = {}
        for index, span in enumerate(self._spans):
            by_length.setdefault(len(span.ids), []).append(index)
        groups = []
        for members in by_length.values():
            sequences = [self._spans[index].sequence for index in members]
            sources = self._tensor([sequence.state for sequence in sequences])
            targets = self._tensor([sequence.next_state for sequence in sequences])
            groups.append(StateGroup(self._rows(members), sources, targets))
        return groups

    def _rows(self, members: list[int]) -> Tensor:
        firsts = np.array([self._offsets[index] for index in members])
        return self._tensor(firsts[:, None] + np.arange(len(self._spans[members[0]].ids)))

    def _tensor(self, values: NDArray[Any] | list[int]) -> Tensor:
        return torch.as_tensor(values, device=self.pool.device)


def _visible(
    layer: AttentionLayer, query_positions: Tensor, horizons: Tensor, key_positions: Tensor
) -> Tensor:
    """The mask, as [spans, queries, keys]."""
    query_at = query_positions[:, :, None]
    key_at = key_positions[:, None, :]
    visible = key_at <= horizons[:, :, None]
    if layer.window and layer.is_chunked:
        visible &= key_at >= query_at // layer.window * layer.window
    elif layer.window:
        visible &= key_at > query_at - layer.window
    return visible


def _attention(layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """From [spans, heads, tokens, width], to [spans, queries, heads, width]."""
    spans, heads, queries, width = q.shape
    # With a mask, CUDA's frugal kernel takes no grouped queries, and the other one holds every
    # score. So the heads of a group pose as more queries of one head.
    q = q.reshape(spans, layer.kv_heads, -1, width)
    visible = visible.repeat(1, heads // layer.kv_heads, 1)[:, None]
    if layer.softcap is None and layer.sinks is None:
        attended = scaled_dot_product_attention(q, k, v, visible, scale=layer.scale)
    else:
        scores = (q @ k.mT).float() * layer.scale
        if layer.softcap is not None:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        totals = scores.logsumexp(-1, keepdim=True)
        if layer.sinks is not None:
            sinks = layer.sinks.float().repeat_interleave(queries).view(layer.kv_heads, -1, 1)
            totals = torch.logaddexp(totals, sinks)
        attended = (scores - totals).exp().to(v.dtype) @ v
    return attended.reshape(spans, heads, queries, -1).transpose(1, 2)


def _gather(source: Tensor, indices: Tensor) -> Tensor:
    rows: Tensor = source.index_select(0, indices.flatten()).unflatten(0, indices.shape)
    return rows.transpose(1, 2)
