"""Tries each fast path at load, and keeps those that agree with the plain one."""

import logging
from typing import Any

import numpy as np
import torch

from lmworker.plan import Sampling
from lmworker.runtime.devices import free_main_memory
from lmworker.runtime.engines import prepack, sampler
from lmworker.runtime.engines.batched.attention import Unpackable
from lmworker.runtime.engines.batched.probe import Probe
from lmworker.runtime.engines.batched.runner import Runner
from lmworker.runtime.engines.batched.stock import StockRunner, check_config

log = logging.getLogger(__name__)

Features = dict[str, bool]


def fastest_runner(model: Any, sample_ids: list[int], native: bool) -> tuple[Runner, Features]:
    """A runner and its fast paths, or raise `Unpackable` and leave the model as it was."""
    check_config(model)
    probe = Probe(model, sample_ids)
    if native and model.device.type == "cpu" and (runner := _native(model, probe)):
        return runner, {"native_kernels": True, "prepacked_weights": True}
    runner = _stock(model, probe)
    return runner, {"native_kernels": False, "prepacked_weights": _prepack(model, runner, probe)}


def fastest_sampler(native: bool) -> sampler.Sampler:
    """The native sampler, if it is wanted and draws the plain one's tokens."""
    if not native:
        return sampler.sample
    logits = torch.randn(8, 1000, generator=torch.Generator().manual_seed(0))
    settings = (Sampling(seed=at, top_k=at % 3 * 50, top_p=1 - at % 2 / 2) for at in range(8))
    rows = [sampler.Row(sampling, np.arange(3), 1) for sampling in settings]
    try:
        from lmworker.runtime.engines.native.sampler import sample
    except ImportError:
        return sampler.sample
    if sample(logits, rows) == sampler.sample(logits, rows):
        return sample
    log.warning("The native sampler is off, as it draws other tokens than the plain one")
    return sampler.sample


def _native(model: Any, probe: Probe) -> Runner | None:
    try:
        from lmworker.runtime.engines.native.runner import NativeRunner, obstacle
    except ImportError as error:
        log.info("The native kernels are off: %s", error)
        return None
    reason = obstacle(model)
    if not reason and sum(weight.nbytes for weight in model.parameters()) > free_main_memory():
        reason = "there is no memory for the copy of the weights that they load from"
    if reason:
        log.info("The native kernels are off: %s", reason)
        return None
    try:
        runner = NativeRunner(model)
        probe.check(runner)
    except Exception as error:
        log.warning("The native kernels are off, as they fail on this model: %s", error)
        return None
    return runner


def _stock(model: Any, probe: Probe) -> Runner:
    stock_attention = model.config._attn_implementation
    try:
        runner = StockRunner(model)
        probe.check(runner)
    except Exception as error:
        model.set_attn_implementation(stock_attention)
        if isinstance(error, Unpackable):
            raise
        raise Unpackable(f"a packed pass raises {error!r}") from error
    return runner


def _prepack(model: Any, runner: Runner, probe: Probe) -> bool:
    if not prepack.can_prepack(model.device, model.dtype):
        return False
    try:
        prepack.prepack(model)
        probe.check(runner)
    except Exception as error:
        prepack.unpack(model)
        log.warning("Prepacked weights are off: %s", error)
        return False
    return True
