"""Finds the fastest Triton runner that agrees with the plain one on the real device."""

import logging
from typing import Any

from lmworker.errors import ConfigError
from lmworker.runtime.adapters.targets import Targets
from lmworker.runtime.engines.batched.probe import Probe
from lmworker.runtime.engines.batched.runner import Runner
from lmworker.runtime.engines.families.ops import Unsupported
from lmworker.runtime.engines.features import Features, feature_check
from lmworker.runtime.engines.gpu import checks, experts, graphs
from lmworker.runtime.engines.gpu.ops import family_forward
from lmworker.runtime.engines.gpu.runner import Forward, TritonRunner
from lmworker.runtime.engines.stock.runner import StockRunner

log = logging.getLogger(__name__)


def fastest_triton_runner(
    model: Any,
    plain: StockRunner,
    probe: Probe,
    graph_tokens: int,
    jobs: int,
    features: Features,
    targets: Targets | None = None,
) -> Runner:
    """Graphs are for steps of up to `graph_tokens`, if that is not 0. Notes the paths that hold."""
    best: Runner = plain
    forward: Forward = plain.hooked.forward
    with feature_check("triton_attention", features):
        checks.check_attention(plain.layout, model.device)
        runner = TritonRunner(plain, forward)
        probe.check(runner)
        best = runner
    if not features["triton_attention"]:
        return plain

    if modules := experts.experts_modules(model):
        with feature_check("the experts' kernel", {}):
            checks.check_experts(modules)
            with experts.switching_to_kernel(modules):
                probe.check(best)

    try:
        with feature_check("fused_layers", features, passing=Unsupported):
            own_targets = None if targets is None else Targets()
            fused = family_forward(model, own_targets)
            runner = TritonRunner(plain, fused)
            probe.check(runner)
            if plain.layout.states:
                checks.check_long_spans(runner, plain, probe.sample_ids)
            best = runner
            forward = fused
            if targets is not None and own_targets:
                targets.clear()
                targets.update(own_targets)
    except Unsupported as reason:
        log.info("The fused layers are off: %s", reason)

    if graph_tokens:
        has_stock_mixers = bool(plain.layout.states) and not features["fused_layers"]
        buckets = graphs.buckets(jobs if has_stock_mixers else graph_tokens)
        with feature_check("cuda_graphs", features):
            runner = TritonRunner(plain, forward, buckets, records_decoding_only=has_stock_mixers)
            probe.check(runner)
            checks.check_graphs(runner, probe.sample_ids)
            best = runner
    if targets is not None:
        assert isinstance(best, TritonRunner)
        _take_adapters(best, model)
    return best


def _take_adapters(runner: TritonRunner, model: Any) -> None:
    passed: Features = {}
    with feature_check("the adapters' kernel", passed):
        checks.check_adapters(model.dtype, model.device)
    if not passed:
        hint = "start with --no-native-kernels"
        raise ConfigError("its kernel fails on this GPU", field="adapter_dir", hint=hint)
    runner.takes_adapters = True
