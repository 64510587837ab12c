"""The operations in plain torch. This defines them: every kernel must give the same."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lmworker.runtime.engines.batched.runner import PictureRows
from lmworker.runtime.engines.families.adapted import Adapted, unwrap
from lmworker.runtime.engines.families.ops import (
    Activation,
    Attention,
    DeltaRule,
    Experts,
    Norm,
    Rope,
    Unsupported,
)
from lmworker.runtime.engines.stock.hooks import Step

_L2_EPSILON = 1e-6


class Linear(NamedTuple):
    """A matrix as torch has it."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


class PlainLoader:
    """Shares the model's weights, so memory does not grow."""

    def linear(self, *layers: Any) -> Linear:
        """The layers' own weights become views of the joined one."""
        weights = [plain_weight(layer) for layer in layers]
        if len(layers) == 1:
            return Linear(weights[0], getattr(layers[0], "bias", None))
        joined = torch.cat(weights)
        views = joined.split([len(weight) for weight in weights])
        for layer, view in zip(layers, views, strict=True):
            layer.weight.data = view
        if layers[0].bias is None:
            return Linear(joined, None)
        return Linear(joined, torch.cat([layer.bias for layer in layers]))

    def gated(self, gate: Any, up: Any) -> Linear:
        """The gate's rows, and then the others."""
        return self.linear(gate, up)

    def experts(self, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        """As they are."""
        return gate_up.detach(), down.detach()

    def embedding(self, table: Any) -> Tensor:
        """As it is."""
        return plain_weight(table)


def plain_weight(layer: Any) -> Tensor:
    """A layer's weight. Raises `Unsupported` if the layer is more than that and a bias."""
    is_own_class = type(layer).__module__.startswith(("torch.nn.", "transformers.models."))
    if not is_own_class or not layer.weight.is_floating_point():
        raise Unsupported(f"they do not read the weights of a {type(layer).__name__}")
    weight: Tensor = layer.weight.detach()
    return weight


class PlainOps:
    """One step. See `Ops` for what each method does."""

    def __init__(self, step: Step, pictures: PictureRows | None = None) -> None:
        self.step = step
        self.pictures = pictures
        self._angles: dict[Rope, Tensor] = {}

    def embed(self, table: Tensor | Adapted, scale: float) -> Tensor:
        """The first layer's input."""
        own = self._rows_of(table, self.step.ids.clamp_min(0)) * scale
        return own if self.pictures is None else self._or_pictures(own, self.pictures.embeddings)

    def look_up(self, table: Tensor | Adapted, scale: float) -> Tensor:
        """Another table's rows."""
        ids = self.step.ids[:, None]
        if self.pictures is not None:
            ids = self._or_pictures(ids, self.pictures.ids[:, None])
        return self._rows_of(table, ids[:, 0]) * scale

    def add_pictures(self, x: Tensor, layer: int) -> Tensor:
        """DeepStack."""
        additions = self.pictures.additions if self.pictures else None
        if additions is None or layer >= len(additions):
            return x
        return x + self._or_pictures(torch.zeros_like(x), additions[layer])

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """RMSNorm."""
        runs: Tensor = x.float().unflatten(-1, (-1, len(norm.weight)))
        scales = torch.rsqrt(runs.square().mean(-1, keepdim=True) + norm.epsilon)
        return (runs * scales * norm.weight).flatten(-2).to(x.dtype)

    def add(self, x: Tensor, change: Tensor, scale: float = 1.0) -> Tensor:
        """A scaled sum."""
        return x + change if scale == 1 else (x + change) * scale

    def add_norm(
        self, x: Tensor, change: Tensor, norm: Norm, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """A sum and its norm."""
        added = self.add(x, change, scale)
        return added, self.norm(added, norm)

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        """A view."""
        return x[:, first : first + count]

    def multiply(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """Gate some rows."""
        if activation == Activation.SILU:
            return x * functional.silu(gates)
        if activation == Activation.GELU_TANH:
            return x * functional.gelu(gates, approximate="tanh")
        return x * torch.sigmoid(gates)

    def linear(self, x: Tensor, matrix: Linear | Adapted, is_head: bool = False) -> Tensor:
        """A product."""
        own, targets = unwrap(matrix)
        out = functional.linear(x, own.weight, own.bias)
        if targets:
            self.step.adapt(out, x, targets, is_head)
        return out

    def gated(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        """An MLP's first half."""
        gates, up = self.linear(x, matrix).chunk(2, -1)
        return self.multiply(up, gates, activation)

    def attention(self, qkv: Tensor, layer: Attention) -> Tensor:
        """Attention over the pool's pages."""
        shape = self.step.pool.layout.attention[layer.index]
        heads = qkv.unflatten(1, (-1, shape.width))
        query_count = 2 * shape.heads if layer.is_gated else shape.heads
        query = heads[:, : query_count : 2 if layer.is_gated else 1]
        key = heads[:, query_count : query_count + shape.kv_heads]
        value = key if layer.values_are_keys else heads[:, query_count + shape.kv_heads :]
        if layer.query_norm:
            query = self.norm(query, layer.query_norm)
        if layer.key_norm:
            key = self.norm(key, layer.key_norm)
        if layer.value_norm:
            value = self.norm(value, layer.value_norm)
        cos_sin = self.cos_sin(layer.rope)
        query = _rotate(query, cos_sin)
        key = _rotate(key, cos_sin)
        attended = self.step.attend(layer.index, query, key, value)
        if layer.is_gated:
            attended = attended * torch.sigmoid(heads[:, 1:query_count:2])
        return attended.flatten(1)

    def delta_rule(self, projected: Tensor, layer: DeltaRule) -> Tensor:
        """Token by token, with spans of one length as a batch."""
        recent_inputs, states = self.step.pool.states[layer.state : layer.state + 2]
        channels, taps = layer.convolution.shape
        heads = layer.value_heads
        output = projected.new_empty(len(projected), heads * layer.value_width)
        for group in self.step.state_groups:
            rows = projected[group.rows].float()  # [spans, tokens, width]
            inputs, z, b, a = rows.split([channels, output.shape[1], heads, heads], -1)
            inputs = torch.cat([recent_inputs[group.sources].float(), inputs.mT], -1)
            recent_inputs[group.targets] = inputs[..., -taps:].to(recent_inputs.dtype)
            convolved = functional.conv1d(inputs, layer.convolution[:, None], groups=channels)
            qkv = functional.silu(convolved[..., 1:]).mT
            decays = torch.exp(layer.decay_rates * functional.softplus(a + layer.decay_bias))
            state = states[group.sources].float()
            mixed = _recur(layer, state, qkv, decays, torch.sigmoid(b))
            states[group.targets] = state.to(states.dtype)
            gated = self.norm(mixed, layer.norm) * functional.silu(z)
            output[group.rows] = gated.to(output.dtype)
        return output

    def route(self, scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        """Each token's experts' weights in float32, and their indices: both [tokens, top_k]."""
        weights, chosen = scores.float().softmax(-1).topk(experts.top_k)
        if experts.renormalizes:
            weights = weights / weights.sum(-1, keepdim=True)
        if experts.scales is not None:
            weights = weights * experts.scales[chosen]
        return weights, chosen

    def experts(self, x: Tensor, scores: Tensor, layer: Experts) -> Tensor:
        """A product for each expert that has tokens. The host waits to learn which those are."""
        weights, chosen = self.route(scores, layer)
        outputs = x.new_empty(*chosen.shape, x.shape[1])
        for expert in set(chosen.flatten().tolist()):
            tokens, ranks = torch.where(chosen == expert)
            gates, up = functional.linear(x[tokens], layer.gate_up[expert]).chunk(2, -1)
            gated = self.multiply(up, gates, layer.activation)
            outputs[tokens, ranks] = functional.linear(gated, layer.down[expert])
        return (outputs * weights[..., None]).sum(1).to(x.dtype)

    def head(self, x: Tensor, matrix: Linear, softcap: float | None = None) -> Tensor:
        """The logits of the step's wanted rows."""
        logits = self.linear(x.index_select(0, self.step.wanted), matrix, is_head=True)
        return logits if softcap is None else torch.tanh(logits / softcap) * softcap

    def cos_sin(self, rope: Rope) -> Tensor:
        """[tokens, the cosines and then the sines], in float32."""
        if rope not in self._angles:
            positions = self.step.rope_positions[:, None]
            given = self.pictures.rope_positions if self.pictures else None
            if given is not None:
                if rope.axes is None:
                    raise ValueError("this model's RoPE takes one position for a token, not three")
                positions = self._or_pictures(positions, given.T)[:, rope.axes]
            angles = positions * rope.frequencies
            self._angles[rope] = torch.cat([angles.cos(), angles.sin()], 1) * rope.amplitude
        return self._angles[rope]

    def _rows_of(self, table: Tensor | Adapted, ids: Tensor) -> Tensor:
        own, targets = unwrap(table)
        rows: Tensor = own[ids]
        if targets:
            self.step.adapt(rows, ids, targets)
        return rows

    def _or_pictures(self, own: Tensor, given: Tensor) -> Tensor:
        """`own` [tokens, width], but with its row of `given` for each picture token."""
        ids = self.step.ids
        rows = given.to(own)[(-1 - ids).clamp_min(0)]
        return torch.where(ids[:, None] < 0, rows, own)


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, -1)
    half = cos.shape[-1]
    first, second, rest = heads.tensor_split([half, 2 * half], -1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    return rotated.to(heads.dtype)


def _recur(layer: DeltaRule, state: Tensor, qkv: Tensor, decays: Tensor, betas: Tensor) -> Tensor:
    """Update `state` [spans, heads, key, value] in place. The rest are [spans, tokens, width]."""
    key_numbers = layer.key_heads * layer.key_width
    queries, keys, values = qkv.tensor_split([key_numbers, 2 * key_numbers], -1)
    queries = _unit_heads(layer, queries) * layer.key_width**-0.5
    keys = _unit_heads(layer, keys)
    values = values.unflatten(-1, (layer.value_heads, 1, -1))
    outputs = []
    for token in range(qkv.shape[1]):
        key = keys[:, token]
        state *= decays[:, token, :, None, None]
        state += key.mT * betas[:, token, :, None, None] * (values[:, token] - key @ state)
        outputs.append((queries[:, token] @ state).flatten(1))
    return torch.stack(outputs, 1)


def _unit_heads(layer: DeltaRule, x: Tensor) -> Tensor:
    """Queries or keys of length 1, as [spans, tokens, value heads, 1, key]."""
    heads: Tensor = x.unflatten(-1, (layer.key_heads, 1, -1))
    heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + _L2_EPSILON)
    return heads.repeat_interleave(layer.value_heads // layer.key_heads, 2)
