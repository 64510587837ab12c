"""Chooses the fastest runner that agrees with the unmodified model."""

import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmworker.runtime.encoders.batch import Batch, Runner
from lmworker.runtime.encoders.encoding import Text
from lmworker.runtime.encoders.stock import EqualLengths, Packed
from lmworker.runtime.engines.weights import prepack
from lmworker.runtime.engines.weights.quantized import quantize
from lmworker.settings import Settings

log = logging.getLogger(__name__)

_NATIVE_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")
_TOLERANCES = {"float32": 1e-3, "narrow": 0.1, "int8": 0.25, "int4": 0.8}
"""On a difference's length, as a share of the hidden states' own."""
_LEAK_TOLERANCE = 1e-4


def may_be_native(config: Any, device: torch.device, settings: Settings) -> bool:
    """Whether the CPU's kernels are likely to run a model, going by its config alone."""
    return (
        device.type == "cpu"
        and settings.native_kernels
        and settings.dtype != "float16"
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and importlib.util.find_spec("numba") is not None
        and config.model_type in _NATIVE_MODEL_TYPES
    )


def is_faster_on_amx(dtype: torch.dtype, settings: Settings) -> bool:
    """torch's bfloat16 products use Intel's AMX, and are then several times faster than ours."""
    is_narrow = dtype == torch.bfloat16 and settings.quantization == "none"
    return is_narrow and bool(torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx())


def choose_runner(
    body: Any, has_types: bool, samples: Sequence[Text], dtype: torch.dtype, settings: Settings
) -> tuple[Runner, dict[str, bool]]:
    """A runner, and its features. `dtype` is for the CPU's kernels, which copy the weights."""
    plain = EqualLengths(body, has_types)
    batch = Batch(samples, body.device)
    quantization = None if settings.quantization == "none" else settings.quantization
    features = {f"{quantization}_weights": True} if quantization else {}
    if may_be_native(body.config, body.device, settings) and not is_faster_on_amx(dtype, settings):
        try:
            from lmworker.runtime.engines.native.encoder import NativeEncoder

            native = NativeEncoder(body, dtype, quantization)
            _check(native, batch, plain(batch), quantization or _precision(dtype))
        except Exception as reason:
            log.warning("lmworker's CPU kernels do not run this model: %s", reason)
        else:
            return native, features | {"native_kernels": True, "packing": True}

    if quantization:
        log.warning("quantization: on torch's kernels, %s saves memory and is slower", quantization)
        quantize(body, quantization)
    expected = plain(batch)
    if not quantization and prepack.can_prepack(body.device, body.dtype):
        features["prepacked_weights"] = _prepack(body, plain, batch, expected)
    may_use_flash = body.device.type == "cuda" and body.dtype != torch.float32
    for uses_flash in (True, False) if may_use_flash else (False,):
        packed = Packed(body, has_types, uses_flash)
        try:
            packed.attach()
            _check(packed, batch, expected, _precision(body.dtype))
        except Exception as reason:
            packed.detach()
            what = "Flash attention" if uses_flash else "Packing texts of different lengths"
            log.info("%s does not work on this model: %s", what, reason)
        else:
            return packed, features | {"packing": True, "flash_attention": uses_flash}
    return plain, features | {"packing": False}


def _prepack(body: Any, plain: Runner, batch: Batch, expected: Tensor) -> bool:
    try:
        prepack.prepack(body)
        _check(plain, batch, expected, _precision(expected.dtype))
    except Exception as reason:
        log.info("Prepacked weights do not work on this model: %s", reason)
        prepack.unpack(body)
        return False
    return True


def _precision(dtype: torch.dtype) -> str:
    return "float32" if dtype == torch.float32 else "narrow"


def _check(runner: Runner, batch: Batch, expected: Tensor, precision: str) -> None:
    """Rounding could hide a small leak between texts, so that is looked for by itself."""
    found = runner(batch).clone()
    if not _difference(found, expected) <= _TOLERANCES[precision]:
        raise ValueError("the results differ from transformers'")
    middle = batch.spans()[1]
    reversed_others = [
        text if index == 1 else text._replace(ids=text.ids[::-1])
        for index, text in enumerate(batch.texts)
    ]
    beside_others = runner(Batch(reversed_others, batch.device))
    if not _difference(beside_others[middle], found[middle]) <= _LEAK_TOLERANCE:
        raise ValueError("a text's result depends on its neighbours")


def _difference(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())
