"""PEFT's `adapter_config.json`: each layer's scaling, and what lmworker cannot honour."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lmworker.errors import InvalidRequest, Unsupported

_ONLY_FOR_TRAINING = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "lora_ga_config", "astra_config"),
}
_SHOWN_BY_THE_WEIGHTS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "bias", "modules_to_save"),
}
"""The file has a tensor for whatever these have changed, and each tensor is used or refused."""
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Other ways to start, such as PiSSA, subtract from the model's own weights."""


class LoraConfig(BaseModel):
    """The keys that shape the result."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: str
    r: int = Field(default=8, ge=1)
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True

    def rank_of(self, layer: str) -> int:
        """The rank that a layer's weights must have."""
        return int(_by_pattern(self.rank_pattern, layer, self.r))

    def scaling_of(self, layer: str) -> float:
        """The factor on a layer's product."""
        rank = self.rank_of(layer)
        alpha = _by_pattern(self.alpha_pattern, layer, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(text: str) -> LoraConfig:
    """Any other key that is turned on is refused, as it may be a variant from a later PEFT."""
    try:
        config = LoraConfig.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        where = "".join(f" at {part}" for part in fault["loc"][:1])
        raise InvalidRequest(f"its config is wrong{where}: {fault['msg']}") from None
    if config.peft_type.upper() != "LORA":
        raise Unsupported(f"its peft_type is {config.peft_type[:32]!a}, and only LORA is served")
    if config.init_lora_weights not in _KEEP_THE_BASE:
        method = str(config.init_lora_weights)[:32]
        raise Unsupported(
            f"its init_lora_weights, {method!a}, changes the base model",
            hint="have PEFT convert it to a plain LoRA as it saves",
        )
    for key, value in (config.model_extra or {}).items():
        if value and key not in _ONLY_FOR_TRAINING | _SHOWN_BY_THE_WEIGHTS:
            raise Unsupported(f"it has {key[:64]!a}", hint="merge it into the model instead")
    return config


def _by_pattern(patterns: Mapping[str, Any] | None, layer: str, default: float) -> float:
    """A pattern is a regex for the end of a layer's name. The first that fits counts."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", layer):
                return float(value)
        except re.error as error:
            raise InvalidRequest(f"its pattern {pattern[:64]!a} is wrong: {error}") from None
    return default
