"""Compiles every kernel for a GPU that need not be there, and prints a JSON line for each.

The engine's own code makes the launches, for a model on torch's meta device. Its tensors have
no values, so a step that waited for one would raise.
"""

import dataclasses
import itertools
import json
import sys
from unittest import mock

import numpy as np
import torch
import transformers
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.models import SHAPES
from lmworker.protocol.plan import Sampling
from lmworker.runtime.adapters.targets import Targets
from lmworker.runtime.engines.batched.layout import PoolSize
from lmworker.runtime.engines.batched.pages import pages_for
from lmworker.runtime.engines.batched.runner import PictureRows
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.engines.gpu import experts, sampler
from lmworker.runtime.engines.gpu.ops import family_forward
from lmworker.runtime.engines.gpu.runner import TritonRunner
from lmworker.runtime.engines.sampling.row import SamplingRow
from lmworker.runtime.engines.stock.hooks import ATTENTION, HookedModel
from lmworker.runtime.engines.stock.runner import StockRunner
from lmworker.runtime.engines.stock.survey import survey

_LLAMA = SHAPES["llama-8b"] | {"num_hidden_layers": 1}
_QWEN = SHAPES["qwen3.5-0.8b"] | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 32,
}
_GEMMA = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 512,
}
_GEMMA_2 = {"model_type": "gemma2", "num_hidden_layers": 1, "head_dim": 80}
MODELS = {
    "llama-8b": (torch.bfloat16, _LLAMA),
    "qwen3.5": (torch.bfloat16, _QWEN),
    "gemma 4": (torch.float16, _GEMMA),
    "gpt-oss": (torch.bfloat16, {"model_type": "gpt_oss", "num_hidden_layers": 1}),
    "gemma 2": (torch.float32, _GEMMA_2 | {"vocab_size": 50_257}),
}
SAMPLED = ("llama-8b", "gemma 2")
FIRST_STEPS = [[(9, 1)], [(0, 600)]]
LATER_STEPS = [[(4000, 1)] * 16, [(0, 3), (16, 33), (77, 1)], [(5, 1)] * 255, [(1, 2048)]]


class Absent:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def build(shape, dtype):
    config = transformers.AutoConfig.for_model(**shape)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def runner_of(shape, dtype):
    # A survey reads values, so it gets a thin model with the same heads.
    thin = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 512}
    if shape is _LLAMA:
        thin["head_dim"] = 128
    surveyed = survey(build(shape | thin, dtype))
    layout = surveyed.layout
    layers = [
        layer if layer.sinks is None else layer._replace(sinks=layer.sinks.to("meta"))
        for layer in layout.attention
    ]
    layout = dataclasses.replace(layout, attention=tuple(layers))
    with torch.device("meta"):
        model = build(shape, dtype)
    model.set_attn_implementation(ATTENTION)
    plain = StockRunner(HookedModel(model, surveyed._replace(layout=layout)))
    if shape["model_type"] == "gpt_oss":
        with experts.switching_to_kernel(experts.experts_modules(model)):
            return TritonRunner(plain, plain.hooked.forward)
    with mock.patch.object(torch.Tensor, "__float__", return_value=1.0):  # the scales, read at load
        runner = TritonRunner(plain, family_forward(model, Targets() if shape is _LLAMA else None))
    runner.takes_adapters = shape is _LLAMA
    return runner


def run(runner, ranges, pictures=None):
    spans = [Span(Sequence([]), start, [0] * count, 1) for start, count in ranges]
    for span in spans:
        span.sequence.pages = span.sequence.window_pages = [0] * pages_for(span.end)
        span.sequence.adapter = mock.Mock(address=2**40)
    return runner.run(spans, pictures)


def sample(logits):
    history, allowed = np.arange(9), np.ones(2**14, np.uint8)
    heavy = Sampling(top_k=9, top_p=0.5, repetition_penalty=2, presence_penalty=1)
    for how, mask in itertools.product((Sampling(), heavy), (None, allowed)):
        sampler.start(logits, [SamplingRow(how, history, 1, mask)] * len(logits))


def main(capability):
    triton.runtime.driver.set_active(Absent(capability))
    launch, compiled = triton.JITFunction.run, {}

    def compile_only(self, *args, warmup, **options):
        kernel = launch(self, *args, warmup=True, **options)
        compiled.setdefault(kernel.hash, (kernel, name, stage))

    triton.JITFunction.run = compile_only
    for name, (dtype, shape) in MODELS.items():
        runner = runner_of(shape, dtype)
        runner.allocate(PoolSize(1, 1 if runner.layout.window else 0))
        for stage, steps in (("load", FIRST_STEPS), ("serving", LATER_STEPS)):  # noqa: B007
            for ranges in steps:
                logits = run(runner, ranges)
                if name in SAMPLED:
                    sample(logits)
        if name == "gemma 4":
            ids = torch.zeros(1, dtype=torch.long)
            run(runner, LATER_STEPS[1], PictureRows(torch.zeros(1, 1), ids, lookahead=ids))
    for kernel, name, stage in compiled.values():
        facts = {"kernel": kernel.name, "model": name, "stage": stage}
        facts |= {"bytes": len(kernel.asm["cubin"]), "shared": kernel.metadata.shared}
        print(json.dumps({**facts, "tensor_cores": "mma" in kernel.asm["ptx"]}))


if __name__ == "__main__":
    with torch.inference_mode():
        main(int(sys.argv[1]))
