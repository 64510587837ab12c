"""Runners that drive an unmodified transformers model."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from lmworker.runtime.encoders.batch import Batch

_PACKED = "lmworker_packed_texts"
_running: ContextVar["_Pass"] = ContextVar("running")


def first_position(body: Any) -> int:
    """RoBERTa and its kin count positions from just after their padding token's id."""
    embeddings = getattr(body, "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


class EqualLengths:
    """Texts of one length share a pass. This is right for any model, and checks the others."""

    def __init__(self, body: Any, has_types: bool) -> None:
        self._body = body
        self._has_types = has_types
        parameters = inspect.signature(body.forward).parameters
        self._options = {"use_cache": False} if "use_cache" in parameters else {}

    def __call__(self, batch: Batch) -> Tensor:
        starts_by_length = defaultdict(list)
        for start, length in zip(batch.starts, batch.lengths, strict=True):
            starts_by_length[length].append(start)
        places = [np.add.outer(starts, np.arange(n)) for n, starts in starts_by_length.items()]
        hidden = torch.cat([self._run(batch, each).flatten(0, 1) for each in places])
        return hidden[batch.tensor(np.concatenate([each.ravel() for each in places]).argsort())]

    def _run(self, batch: Batch, places: np.ndarray, **more: Tensor) -> Tensor:
        """`places` is [rows, tokens], and says which of the batch's tokens each is."""
        if self._has_types:
            more["token_type_ids"] = batch.tensor(batch.type_ids[places])
        ids = batch.tensor(batch.ids[places])
        hidden: Tensor = self._body(input_ids=ids, **more, **self._options).last_hidden_state
        return hidden


class Packed(EqualLengths):
    """All texts are one row, and attention keeps them apart. Call `attach` first."""

    def __init__(self, body: Any, has_types: bool, uses_flash: bool = False) -> None:
        """With `uses_flash`, one kernel attends for all the texts, where their mask is plain."""
        super().__init__(body, has_types)
        self._uses_flash = uses_flash
        self._first_position = first_position(body)
        self._own_attention = body.config._attn_implementation

    def attach(self) -> None:
        """Have the model call our attention, or raise if it has only its own."""
        if not self._body._can_set_attn_implementation():
            raise NotImplementedError("it has an attention of its own")
        self._body.set_attn_implementation(_PACKED)

    def detach(self) -> None:
        """Give the model its attention back."""
        if self._body.config._attn_implementation == _PACKED:
            self._body.set_attn_implementation(self._own_attention)

    def __call__(self, batch: Batch) -> Tensor:
        _running.set(_Pass(batch, self._uses_flash))
        positions = batch.tensor(batch.positions + self._first_position)[None]
        return self._run(batch, np.arange(len(batch.ids))[None], position_ids=positions)[0]


class _Pass:
    def __init__(self, batch: Batch, uses_flash: bool) -> None:
        self.batch = batch
        self.uses_flash = uses_flash
        self.spans = batch.spans()
        self.bounds = batch.tensor(np.append(0, batch.ends).astype(np.int32))


class _Mask:
    """One kind of layer's mask, for the longest text. Each shorter one has its top left corner."""

    def __init__(self, mask_function: Callable[..., Tensor], **_: Any) -> None:
        batch = _running.get().batch
        longest = int(batch.lengths.argmax())
        places = batch.tensor(np.arange(batch.starts[longest], batch.ends[longest]))
        zero = places.new_zeros(())
        seen = mask_function(zero, zero, places[:, None], places[None])
        seen = seen.expand(len(places), len(places))
        self.is_causal = not seen.all() and torch.equal(seen, torch.ones_like(seen).tril())
        self.pattern = None if self.is_causal or seen.all() else seen


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The tensors are [1, heads, tokens, width], and the result has tokens before heads."""
    if others.get("softcap") or others.get("s_aux") is not None:
        raise NotImplementedError("its attention has a softcap or sinks")
    running = _running.get()
    mask = attention_mask
    options: dict[str, Any] = {"scale": scaling, "enable_gqa": key.shape[1] != query.shape[1]}
    if running.uses_flash and mask.pattern is None:
        from torch.nn.attention.varlen import varlen_attn

        rows = [each[0].transpose(0, 1).contiguous() for each in (query, key, value)]
        longest = int(running.batch.lengths.max())
        options["window_size"] = (-1, 0 if mask.is_causal else -1)
        sizes = (running.bounds, running.bounds, longest, longest)
        mixed: Any = varlen_attn(rows[0], rows[1], rows[2], *sizes, **options)
        return mixed[None], None

    parts = []
    for span in running.spans:
        length = span.stop - span.start
        pattern = None if mask.pattern is None else mask.pattern[:length, :length]
        own = (query[:, :, span], key[:, :, span], value[:, :, span])
        part = scaled_dot_product_attention(*own, pattern, is_causal=mask.is_causal, **options)
        parts.append(part.transpose(1, 2))
    return torch.cat(parts, 1), None


AttentionInterface.register(_PACKED, _attend)
AttentionMaskInterface.register(_PACKED, _Mask)
