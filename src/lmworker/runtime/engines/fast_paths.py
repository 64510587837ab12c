"""Tries each fast path at load, and keeps those that agree with the plain one."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lmworker.protocol.plan import Sampling
from lmworker.runtime.adapters.targets import Targets
from lmworker.runtime.engines import cpu_path
from lmworker.runtime.engines.batched.layout import CacheLayout, CannotBatch
from lmworker.runtime.engines.batched.probe import PicturePrompt, Probe
from lmworker.runtime.engines.batched.runner import Overlap, Runner
from lmworker.runtime.engines.cpu_path import Startup
from lmworker.runtime.engines.families.ops import Unsupported
from lmworker.runtime.engines.features import Features, feature_check
from lmworker.runtime.engines.sampling import sampler
from lmworker.runtime.engines.sampling.row import SamplingRow
from lmworker.runtime.engines.speculation.speculator import MAX_DRAFT_TOKENS
from lmworker.runtime.engines.stock import experts
from lmworker.runtime.engines.stock.adapters import hook_adapters
from lmworker.runtime.engines.stock.hooks import ATTENTION, HookedModel
from lmworker.runtime.engines.stock.runner import StockRunner
from lmworker.runtime.engines.stock.survey import Survey, survey
from lmworker.runtime.engines.weights import prepack
from lmworker.runtime.startup.memo import Memo
from lmworker.settings import Settings

log = logging.getLogger(__name__)

_MIN_CAPABILITY = (8, 0)
"""Triton supports no older GPU."""


def runs_triton(device: torch.device) -> bool:
    """Whether the Triton kernels are the ones to try."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _MIN_CAPABILITY


def warn_of_old_gpu(device: torch.device, settings: Settings) -> None:
    """Say so if a GPU is too old for the Triton kernels."""
    if device.type == "cuda" and settings.native_kernels and not runs_triton(device):
        log.warning(
            "The %s runs on torch's own kernels, which are slower: it has compute capability "
            "%d.%d, and lmworker's kernels need %d.%d",
            torch.cuda.get_device_name(device),
            *torch.cuda.get_device_capability(device),
            *_MIN_CAPABILITY,
        )


def fastest_runner(
    model: Any,
    sample_ids: list[int],
    decode_tokens: int,
    settings: Settings,
    features: Features,
    startup: Startup,
    picture_prompt: PicturePrompt | None = None,
) -> Runner:
    """The fastest runner that passes its checks, which are noted in `features`.

    `decode_tokens` is the most that a step holds without any prefill.
    Raises `CannotBatch`, and leaves the model as it was, if no runner can serve it.
    """
    with _as_cannot_batch("a survey of its layers"):
        surveyed = survey(model)
    probe = Probe(model, sample_ids, picture_prompt)
    is_triton = runs_triton(model.device)
    if settings.native_kernels and model.device.type == "cpu" and not is_triton:
        native = _native(model, surveyed.layout, probe, startup, features)
        if native is not None:
            return native
    if startup.needs_native:
        raise CannotBatch("the CPU's kernels do not run it")
    targets = startup.targets
    if targets is not None:
        targets.clear()  # of whatever the CPU's kernels have added before they failed
    plain = _stock(model, surveyed, probe)
    if mixtures := experts.dense_mixtures(model):
        with feature_check("the grouping of experts", {}), experts.grouping(mixtures):
            probe.check(plain)
    if is_triton and settings.native_kernels:
        graph_tokens = decode_tokens if settings.cuda_graphs else 0
        if targets is not None:
            hook_adapters(plain, targets)
        return _triton(model, plain, probe, graph_tokens, settings, features, targets)
    if prepack.can_prepack(model.device, model.dtype):
        with feature_check("prepacked_weights", features):
            prepack.prepack(model)
            probe.check(plain)
        if not features["prepacked_weights"]:
            prepack.unpack(model)
    if targets is not None:
        hook_adapters(plain, targets)
    return plain


def fastest_sampler(
    model: Any, settings: Settings, features: Features, memo: Memo
) -> sampler.Sampler:
    """The device's own sampler, if it is wanted and draws the plain one's tokens."""
    is_triton = runs_triton(model.device)
    if not settings.native_kernels or not (is_triton or model.device.type == "cpu"):
        return sampler.sample
    try:
        if is_triton:
            from lmworker.runtime.engines.gpu.sampler import sample
        else:
            from lmworker.runtime.engines.native.sampler import sample
    except ImportError:  # the runner has said so
        return sampler.sample
    with feature_check("fast_sampling", features):
        _check_sampler(sample, model, is_known="fast_sampling" in memo.values)
        memo.values["fast_sampling"] = True
    return sample if features["fast_sampling"] else sampler.sample


def overlap_of(
    runner: Runner, model: Any, sample_ids: list[int], features: Features
) -> Overlap | None:
    """The host can work ahead only if neither the runner nor the sampler waits for the device."""
    if not (features["triton_attention"] and features["fast_sampling"]):
        return None
    from lmworker.runtime.engines.gpu import checks
    from lmworker.runtime.engines.gpu.runner import TritonRunner
    from lmworker.runtime.engines.gpu.sampler import start

    assert isinstance(runner, TritonRunner)
    with feature_check("overlap", features):
        checks.check_feed(runner, sample_ids, model)
    return Overlap(start, runner.feed) if features["overlap"] else None


def _check_sampler(sample: sampler.Sampler, model: Any, is_known: bool) -> None:
    """Raise if a sampler draws other tokens than the plain one.

    The logits have the model's shape and dtype, so that this compiles every kernel that jobs need.
    That is all that it does for a sampler that `is_known` from an earlier start.
    """
    vocab_size = model.get_input_embeddings().num_embeddings
    random = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(8, vocab_size, generator=random)).to(model.dtype)
    history = np.array([int(logits[-1].argmax())])  # so the penalty hits the greedy row's best
    for penalty, top_k in itertools.product((1.0, 1.5), (0, 50)):
        samplings = [
            Sampling(seed=seed, top_k=seed % 3 * top_k, top_p=0.5 if seed % 2 else 1.0)
            for seed in range(7)
        ]
        samplings.append(Sampling(temperature=0, repetition_penalty=penalty))
        rows = [SamplingRow(sampling, history, 1) for sampling in samplings]
        tokens = sample(logits.to(model.device), rows)
        if not is_known and tokens != sampler.sample(logits, rows):
            raise ArithmeticError("it draws other tokens than the plain sampler")


def _native(
    model: Any, layout: CacheLayout, probe: Probe, startup: Startup, features: Features
) -> Runner | None:
    runner = None
    with feature_check("native_kernels", features):
        try:
            runner = cpu_path.checked_runner(model, layout, probe, startup)
        except Unsupported as reason:
            log.info("The native kernels are off: %s", reason)
    features["native_kernels"] &= runner is not None
    features["prepacked_weights"] = features["native_kernels"]
    return runner


def _triton(
    model: Any,
    plain: StockRunner,
    probe: Probe,
    graph_tokens: int,
    settings: Settings,
    features: Features,
    targets: Targets | None,
) -> Runner:
    try:
        from lmworker.runtime.engines.gpu.fast_paths import fastest_triton_runner
    except ImportError as error:
        log.warning("The GPU's fast paths are off, as they need Triton: %s", error)
        return plain
    jobs = graph_tokens // (1 + MAX_DRAFT_TOKENS) if settings.speculation else graph_tokens
    return fastest_triton_runner(model, plain, probe, graph_tokens, jobs, features, targets)


def _stock(model: Any, surveyed: Survey, probe: Probe) -> StockRunner:
    own_attention = model.config._attn_implementation
    try:
        with _as_cannot_batch("a packed pass"):
            model.set_attn_implementation(ATTENTION)
            runner = StockRunner(HookedModel(model, surveyed))
            probe.check(runner)
    except CannotBatch:
        model.set_attn_implementation(own_attention)
        raise
    return runner


@contextmanager
def _as_cannot_batch(what: str) -> Iterator[None]:
    try:
        yield
    except CannotBatch:
        raise
    except Exception as error:
        raise CannotBatch(f"{what} raises {error!r}") from error
