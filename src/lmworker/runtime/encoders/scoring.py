"""From a pair's hidden states to its score, by a cross-encoder's own head."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from lmworker.errors import ConfigError, Error
from lmworker.runtime.encoders.batch import Batch
from lmworker.runtime.encoders.pooling import activation_named, not_a_number
from lmworker.runtime.encoders.recipe import Recipe
from lmworker.runtime.model.checkpoint import Checkpoint


class _Given(torch.nn.Module):
    """It takes the transformer's place in the model, and returns what a runner has computed."""

    hidden: Tensor

    def __init__(self, pooler: Any) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, **__: Any) -> Any:
        pooled = self.pooler(self.hidden) if self.pooler else None
        hidden: Any = self.hidden
        return BaseModelOutputWithPoolingAndCrossAttentions(hidden, pooled)


class Scorer:
    """Each architecture has a head of its own, so the model runs with its transformer taken out."""

    def __init__(self, files: Checkpoint, recipe: Recipe, model: Any) -> None:
        """This takes `model` apart. Keep its `base_model` first."""
        if (labels := model.config.num_labels) != 1:
            raise ConfigError(f"{files} is a classifier with {labels} labels, and a reranker has 1")
        self._activation = activation_named(str(recipe.activation), files)
        self._given = _Given(getattr(model.base_model, "pooler", None))
        setattr(model, model.base_model_prefix, self._given)
        self._model = model.float()  # in bfloat16, many documents would get the same score
        # A decoder's head looks for the last token that is not padding, and no text has any.
        model.config.pad_token_id = -1
        sample = torch.randn(1, 5, model.config.hidden_size, device=model.device)
        whole = self._logits(sample)
        self._reads_first = torch.allclose(whole, self._logits(sample[:, :1]), atol=1e-5)
        self._reads_last = torch.allclose(whole, self._logits(sample[:, -1:]), atol=1e-5)

    def __call__(
        self, batch: Batch, hidden: Tensor, requests: Sequence[Mapping[str, Any]]
    ) -> list[float | Error]:
        """Each pair's score."""
        if self._reads_first or self._reads_last:
            places = batch.starts if self._reads_first else batch.ends - 1
            logits = self._logits(hidden[batch.tensor(places), None])
        else:
            logits = torch.cat([self._logits(hidden[None, span]) for span in batch.spans()])
        scores = self._activation(logits)[:, 0].tolist()
        return [score if math.isfinite(score) else not_a_number() for score in scores]

    def _logits(self, hidden: Tensor) -> Tensor:
        self._given.hidden = hidden.float()
        ones = torch.ones(hidden.shape[:2], dtype=torch.long, device=hidden.device)
        logits: Tensor = self._model(input_ids=ones, attention_mask=ones).logits
        return logits
