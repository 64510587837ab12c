"""The families' operations on the Triton kernels. Matrix products stay with cuBLAS."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lmworker.runtime.adapters.targets import Targets
from lmworker.runtime.engines.batched.runner import PictureRows
from lmworker.runtime.engines.families.ops import Activation, Attention, DeltaRule, Experts, Norm
from lmworker.runtime.engines.families.plain import Linear, PlainLoader, PlainOps
from lmworker.runtime.engines.families.registry import load_family
from lmworker.runtime.engines.gpu.kernels import delta_rule, layers
from lmworker.runtime.engines.gpu.kernels.convolution import convolve
from lmworker.runtime.engines.gpu.kernels.experts import Routing, grouped_product, weighted_sum
from lmworker.runtime.engines.gpu.kernels.rotate import rotate_and_store
from lmworker.runtime.engines.gpu.step import TritonStep


def family_forward(
    model: Any, targets: Targets | None = None
) -> Callable[[TritonStep, PictureRows | None], Tensor]:
    """A model's forward pass as its family writes it, on its own weights. Raises `Unsupported`."""
    family = load_family(model, PlainLoader(), targets)
    return lambda step, pictures: family.forward(TritonOps(step, pictures))


class TritonOps(PlainOps):
    """One step. None of these waits for the device. See `Ops` for what each method does."""

    step: TritonStep

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """One kernel."""
        return layers.add_and_norm(x, None, norm)

    def add_norm(
        self, x: Tensor, change: Tensor, norm: Norm, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """One kernel, which leaves the sum in `x`."""
        return x, layers.add_and_norm(x, change, norm, scale)

    def multiply(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """One kernel."""
        gates = gates.as_strided(x.shape, (gates.stride(0), 0)) if gates.shape[1] == 1 else gates
        return layers.multiply(x[:, None], gates[:, None], activation)

    def gated(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        """One product and one kernel."""
        return layers.gate(self.linear(x, matrix), activation)

    def attention(self, qkv: Tensor, layer: Attention) -> Tensor:
        """One kernel before attention's own, and one after them if the layer is gated."""
        pool = self.step.pool
        shape = pool.layout.attention[layer.index]
        cos_sin = self.cos_sin(layer.rope)
        slots = self.step.slots(layer.index)
        query = rotate_and_store(qkv, layer, shape, cos_sin, pool.layers[layer.index], slots)
        attended = self.step.read(layer.index, query)
        if not layer.is_gated:
            return attended.flatten(1)
        gates = qkv.unflatten(1, (-1, shape.width))[:, 1 : 2 * shape.heads : 2]
        return layers.multiply(attended, gates, Activation.SIGMOID)

    def delta_rule(self, projected: Tensor, layer: DeltaRule) -> Tensor:
        """Two kernels for the short spans, two for the long ones, and the norm."""
        batch = self.step.batch
        recent_inputs, states = self.step.pool.states[layer.state : layer.state + 2]
        qkv = projected.new_empty(len(projected), len(layer.convolution))
        # No kernel writes the rows of padding, which go on through the later layers.
        mixed = projected.new_zeros(len(projected), layer.value_heads * layer.value_width)
        short, long = batch.spans.tensor_split([batch.shape.narrow_spans])
        for spans, is_long in ((short, False), (long, True)):
            if len(spans):
                convolve(qkv, projected, layer.convolution, recent_inputs, spans, is_long)
                delta_rule.recur(mixed, qkv, projected, layer, states, spans, is_long)
        return delta_rule.gated_norm(mixed, projected, layer)

    def experts(self, x: Tensor, scores: Tensor, layer: Experts) -> Tensor:
        """Two grouped products."""
        weights, chosen = self.route(scores, layer)
        routing = Routing.of(chosen, len(layer.down))
        gated = layers.gate(grouped_product(x, layer.gate_up, routing), layer.activation)
        return weighted_sum(grouped_product(gated, layer.down, routing), weights)
