"""Whether a model will run on the CPU's own kernels, and the runner that it then gets."""

import importlib.util
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lmworker.runtime.adapters.targets import Targets
from lmworker.runtime.devices import free_main_memory
from lmworker.runtime.engines.batched.layout import AttentionLayer, CacheLayout, StatePart
from lmworker.runtime.engines.batched.probe import Probe
from lmworker.runtime.engines.batched.runner import Runner
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.engines.families.ops import Unsupported
from lmworker.runtime.engines.families.registry import has_family
from lmworker.runtime.startup.memo import Memo
from lmworker.settings import Settings

if TYPE_CHECKING:
    from lmworker.runtime.engines.native.saved_weights import SavedWeights

BYTES_PER_WEIGHT = {"int8": 1.06, "int4": 0.62}
"""About what the quantized formats take, with their scales."""
_TOLERANCES = {"int8": 0.25, "int4": 0.8}
"""For the probe. Unrelated logits differ by 1.4. The products have an exact check of their own."""


class Startup(NamedTuple):
    """What loading has settled for one model's runner."""

    memo: Memo
    needs_native: bool = False
    """Whether its dtype or quantization was chosen for the CPU's kernels, and suits no others."""
    quantization: str | None = None
    """What those kernels are to make of the weights."""
    saved_weights: "SavedWeights | None" = None
    targets: Targets | None = None
    """If it is to take adapters, the runner adds its layers to these."""


def is_expected(config: Any, settings: Settings) -> bool:
    """Whether the kernels are likely to run a model on a CPU, going by its config alone."""
    text = config.get_text_config(decoder=True)
    return (
        settings.native_kernels
        and settings.dtype != "float16"
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and importlib.util.find_spec("numba") is not None
        and has_family(text.model_type)
        and not any(getattr(each, "quantization_config", None) for each in (config, text))
    )


def checked_runner(model: Any, layout: CacheLayout, probe: Probe, startup: Startup) -> Runner:
    """Raises `Unsupported` if the kernels do not apply, and anything else if they are wrong."""
    runner = _runner(model, layout, startup)
    if startup.quantization:
        from lmworker.runtime.engines.native.quantized.check import check
        from lmworker.runtime.engines.native.quantized.layout import BITS

        for bits in sorted({BITS[startup.quantization], 8}):  # the head always has 8
            check(bits)
    probe.check(runner, _TOLERANCES.get(startup.quantization or ""))
    _save_weights(startup)
    attention = [tuple(layer) for layer in layout.attention]
    states = [tuple(part) for part in layout.states]
    startup.memo.values["native_layout"] = (layout.dtype, attention, states, layout.rope_switch)
    return runner


def has_passed(memo: Memo) -> bool:
    """Whether `checked_runner` has passed at an earlier start."""
    return "native_layout" in memo.values


def remembered_runner(model: Any, startup: Startup) -> Runner:
    """The runner that has passed before. The model's own code does not run."""
    dtype, attention, states, rope_switch = startup.memo.values["native_layout"]
    layers = tuple(AttentionLayer(*layer) for layer in attention)
    parts = tuple(StatePart(*part) for part in states)
    runner = _runner(model, CacheLayout(dtype, layers, parts, rope_switch), startup)
    sequence = Sequence([0])
    sequence.pages = [0]
    runner.run([Span(sequence, 0, [0], 1)])  # or the first job would wait for the kernels to load
    _save_weights(startup)
    return runner


def _runner(model: Any, layout: CacheLayout, startup: Startup) -> Runner:
    try:
        from lmworker.runtime.engines.native.runner import NativeRunner
    except ImportError as error:
        raise Unsupported(str(error)) from None
    # A quantized copy is the smallest form that the model has, so there is nothing to fall back on.
    size = sum(weight.nbytes for weight in model.parameters())
    if not startup.quantization and size > free_main_memory():
        raise Unsupported("there is no memory for their copy of the weights")
    return NativeRunner(model, layout, startup.quantization, startup.saved_weights, startup.targets)


def _save_weights(startup: Startup) -> None:
    if startup.saved_weights:
        startup.saved_weights.save()
