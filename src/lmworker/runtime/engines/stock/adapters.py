"""Hooks that add adapters' products to the layers of an unmodified model."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module
from transformers.pytorch_utils import Conv1D

from lmworker.runtime.adapters.targets import Target, Targets
from lmworker.runtime.engines.batched.layout import PoolSize
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.engines.stock.hooks import current_step
from lmworker.runtime.engines.stock.runner import StockRunner
from lmworker.runtime.engines.weights.prepack import PackedLinear
from lmworker.runtime.engines.weights.quantized import Int4Linear, Int8Linear

_LINEAR = (Linear, Conv1D, PackedLinear, Int8Linear, Int4Linear)
_TOKENS = 7
_OUTPUTS = 3

_Shapes = tuple[torch.Size, torch.Size]


def hook_adapters(plain: StockRunner, targets: Targets) -> None:
    """Make a target of each layer that a step calls with one row for each token, in order.

    That leaves out experts, recurrent mixers, and any layer whose weights the model reads itself.
    """
    model = plain.hooked.model
    embedding: Any = model.get_input_embeddings()
    head = model.get_output_embeddings()
    in_mixers = {layer for mixer in plain.hooked.mixers for layer in mixer.modules()}
    layers: dict[Module, str] = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, _LINEAR) and layer not in in_mixers and ".experts." not in name
    }
    if isinstance(embedding, Embedding):
        layers[embedding] = next(name for name, each in model.named_modules() if each is embedding)
    for layer, calls in _calls(plain, list(layers)).items():
        rows = {out.numel() // out[-1] for _, out in calls}
        is_head = layer is head and rows == {_OUTPUTS}
        if is_head or rows == {_TOKENS}:
            x, out = calls[0]
            inputs = layer.num_embeddings if isinstance(layer, Embedding) else x[-1]
            target = targets.add(layers[layer], inputs, out[-1], layer is embedding)
            layer.register_forward_hook(functools.partial(_adapt, target, is_head))


def _calls(plain: StockRunner, layers: list[Module]) -> dict[Module, list[_Shapes]]:
    calls: dict[Module, list[_Shapes]] = {layer: [] for layer in layers}

    def note(layer: Module, args: tuple[Any, ...], out: Any) -> None:
        if args and isinstance(out, Tensor):
            calls[layer].append((args[0].shape, out.shape))

    handles = [layer.register_forward_hook(note) for layer in layers]
    sequence = Sequence([0] * _TOKENS)
    sequence.pages = [0]
    plain.allocate(PoolSize(1))
    plain.run([Span(sequence, 0, [0] * _TOKENS, _OUTPUTS)])
    for handle in handles:
        handle.remove()
    return calls


def _adapt(target: Target, is_head: bool, layer: Module, args: Any, out: Tensor) -> Tensor | None:
    step = current_step()
    if step is None:
        return None
    rows = out.reshape(-1, target.outputs)
    if not target.is_embedding:
        step.adapt(rows, args[0].reshape(-1, target.inputs), [target], is_head)
        return rows.view(out.shape)
    change = torch.zeros_like(rows)
    step.adapt(change, args[0].flatten(), [target])
    scale: Any = getattr(layer, "embed_scale", 1.0)  # Gemma's table scales its rows itself
    return out + change.mul(scale).to(out.dtype).view(out.shape)
