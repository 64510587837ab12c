"""The hooks, which do nothing unless a packed step is under way."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from lmworker.runtime.adapters.targets import Target
from lmworker.runtime.engines.batched.pool import Pool
from lmworker.runtime.engines.batched.runner import PictureRows
from lmworker.runtime.engines.stock import rope
from lmworker.runtime.engines.stock.attention import StateGroup
from lmworker.runtime.engines.stock.mixers import Mixer, as_tuple
from lmworker.runtime.engines.stock.survey import Survey

ATTENTION = "lmworker_paged"


class Step(Protocol):
    """A packed step, in plain torch or on the GPU's kernels. Tensors have a row for each token."""

    pool: Pool
    ids: Tensor
    positions: Tensor
    rope_positions: Tensor
    wanted: Tensor

    @property
    def is_long(self) -> Tensor:
        """Which tokens have LongRoPE's second set of frequencies."""

    @property
    def state_groups(self) -> list[StateGroup]:
        """The spans by length, for the recurrent layers."""

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The attention layer with this index in the layout. Tensors are [tokens, heads, width]."""

    def adapt(
        self, out: Tensor, x: Tensor, targets: Sequence[Target], is_head: bool = False
    ) -> None:
        """Add each row's adapter's product to `out`. The head has a row for each of `wanted`."""


_step: ContextVar[Step | None] = ContextVar("step", default=None)
_layer_indices: ContextVar[Iterator[int]] = ContextVar("layer_indices")


class HookedModel:
    """A model that takes packed steps, once its attention is set to `ATTENTION`."""

    def __init__(self, model: Any, survey: Survey) -> None:
        self.model = model
        self.layout = survey.layout
        self.mixers = [mixer.module for mixer in survey.mixers]
        self._gives_all_logits = survey.gives_all_logits
        for mixer in survey.mixers:
            _hook(mixer.module, functools.partial(_mix, mixer, survey.cache))
        for module, cache_argument in survey.counting:
            _hook(module, functools.partial(_count_from_positions, cache_argument))
        for module in rope.switching_modules(model):
            _hook(module, _rotate)

    def forward(self, step: Step, pictures: PictureRows | None = None) -> Tensor:
        """The logits of the step's wanted rows."""
        _step.set(step)
        _layer_indices.set(itertools.count())
        ids = step.ids.long()
        positions = step.rope_positions.long()
        try:
            if pictures is None:
                inputs = {"input_ids": ids[None], "position_ids": positions[None]}
            else:
                inputs = _inputs_with_pictures(self.model, ids, positions, pictures)
            output = self.model(**inputs, logits_to_keep=step.wanted, use_cache=False)
        finally:
            _step.set(None)
        logits: Tensor = output.logits[0]
        return logits[step.wanted] if self._gives_all_logits else logits


def current_step() -> Step | None:
    """The packed step that is under way."""
    return _step.get()


def _inputs_with_pictures(
    model: Any, ids: Tensor, positions: Tensor, pictures: PictureRows
) -> dict[str, Any]:
    """What a vision model would hand its language model, under transformers' names."""
    is_picture = ids < 0
    rows = -1 - ids[is_picture]
    ids = ids.masked_scatter(is_picture, pictures.ids.to(ids)[rows])
    embeddings = model.get_input_embeddings()(ids)
    embeddings[is_picture] = pictures.embeddings.to(embeddings)[rows]
    inputs: dict[str, Any] = {"inputs_embeds": embeddings[None], "position_ids": positions[None]}
    decoder = model.get_decoder()
    if getattr(decoder, "hidden_size_per_layer_input", 0):
        inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(ids[None])
    if pictures.rope_positions is not None:
        axes = positions.repeat(len(pictures.rope_positions), 1)
        axes[:, is_picture] = pictures.rope_positions.to(axes)[:, rows]
        inputs["position_ids"] = axes[:, None]
    if pictures.additions is not None:
        inputs["visual_pos_masks"] = is_picture[None]
        inputs["deepstack_visual_embeds"] = list(pictures.additions.to(embeddings)[:, rows])
    return inputs


def _hook(module: Any, replacement: Callable[..., Any]) -> None:
    """In a step, call `replacement(step, forward, ...)` in place of the module's `forward`."""
    forward = module.forward

    def hooked(*args: Any, **kwargs: Any) -> Any:
        step = _step.get()
        if step is None:
            return forward(*args, **kwargs)
        return replacement(step, forward, *args, **kwargs)

    module.forward = hooked


def _attend(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any) -> Any:
    """transformers' attention interface. Tensors arrive as [1, heads, tokens, width]."""
    step = _step.get()
    assert step
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return step.attend(next(_layer_indices.get()), q, k, v)[None], None


AttentionInterface.register(ATTENTION, _attend)


def _mix(
    mixer: Mixer, cache: Any, step: Step, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a recurrent mixer once for each group of spans, as a batch, on their gathered states."""
    tokens = len(step.ids)
    mixed: dict[int, Tensor] = {}
    for group in step.state_groups:
        for index, key in mixer.parts.items():
            key.holder(cache)[key.number] = step.pool.states[index][group.sources]
        own_args = [_rows_of(value, group.rows, tokens) for value in args]
        own_kwargs = {name: _rows_of(value, group.rows, tokens) for name, value in kwargs.items()}
        output = _call_with(forward, own_args, own_kwargs, mixer.cache_argument, cache)
        for index, key in mixer.parts.items():
            holder = key.holder(cache)
            step.pool.states[index][group.targets] = holder[key.number]
            holder[key.number] = None
        outputs = as_tuple(output)
        for index in mixer.token_outputs:
            if index not in mixed:
                mixed[index] = outputs[index].new_zeros(1, tokens, *outputs[index].shape[2:])
            mixed[index][0, group.rows] = outputs[index]
    whole = tuple(mixed.get(index, each) for index, each in enumerate(outputs))
    return whole if isinstance(output, tuple) else whole[0]


def _rows_of(value: Any, rows: Tensor, tokens: int) -> Any:
    """An argument with a row for each token, as [spans, tokens, ...]. Any other stays as it is."""
    if isinstance(value, tuple):
        return tuple(_rows_of(each, rows, tokens) for each in value)
    if isinstance(value, Tensor) and value.shape[:2] == (1, tokens):
        return value[0, rows]
    return value


class _Lengths:
    """Stands for the cache, where a module adds its length to `arange(tokens)` for positions."""

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._positions - torch.arange(len(self._positions), device=self._positions.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


def _count_from_positions(
    cache_argument: str | int, step: Step, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return _call_with(forward, list(args), kwargs, cache_argument, _Lengths(step.positions))


def _rotate(step: Step, forward: Callable[..., Any], x: Tensor, position_ids: Tensor) -> Any:
    switch = step.pool.layout.rope_switch
    return rope.angles_by_token(forward, switch, step.is_long, x, position_ids)


def _call_with(
    forward: Callable[..., Any],
    args: list[Any],
    kwargs: dict[str, Any],
    argument: str | int,
    value: Any,
) -> Any:
    if isinstance(argument, int):
        args[argument] = value
    else:
        kwargs[argument] = value
    return forward(*args, **kwargs)
