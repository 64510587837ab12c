"""Which family runs a model."""

from collections.abc import Callable
from typing import Any

import torch

from lmworker.runtime.adapters.targets import Targets
from lmworker.runtime.engines.families import gemma, llama, qwen3_5
from lmworker.runtime.engines.families.adapted import AdaptingLoader
from lmworker.runtime.engines.families.ops import Family, Loader, Unsupported

_FAMILIES: dict[str, Callable[[Any, Loader], Family]] = {
    **dict.fromkeys(llama.MODEL_TYPES, llama.Llama),
    **dict.fromkeys(qwen3_5.MODEL_TYPES, qwen3_5.Qwen3_5),
    **dict.fromkeys(gemma.MODEL_TYPES, gemma.Gemma),
}


def has_family(model_type: str) -> bool:
    """Whether an architecture has a family. `load_family` can still refuse one of its models."""
    return model_type in _FAMILIES


@torch.no_grad()
def load_family(model: Any, load: Loader, targets: Targets | None = None) -> Family:
    """A causal model as its family, with a supplier's weights. Raises `Unsupported`.

    With `targets`, it takes adapters, and its layers are added to those.
    """
    body = getattr(model, "model", model)
    model_type = getattr(body, "config", model.config).model_type
    if model_type not in _FAMILIES:
        raise Unsupported(f"they run only these architectures: {', '.join(sorted(_FAMILIES))}")
    if not type(body).__module__.startswith("transformers."):
        raise Unsupported("the model has code of its own")
    if targets is not None:
        load = AdaptingLoader(load, model, targets)
    return _FAMILIES[model_type](model, load)
