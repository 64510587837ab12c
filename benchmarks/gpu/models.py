"""Random weights in a real model's shape, and prompts for them."""

import random

import torch
import transformers

from benchmarks.gpu.figures import PROMPT_TOKENS

FAST_PATHS = ("triton_attention", "fused_layers", "cuda_graphs", "fast_sampling", "overlap")
"""The features that make up the tuned path."""
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SHAPES = {
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _LLAMA_3_ROPE,
    },
}
SHAPES["tiny"] = SHAPES["llama-8b"] | {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def random_model(shape):
    """The same weights in every process."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    # At full size, random layers amplify rounding until the checks at load could fail.
    for layer in model.model.layers:
        for output in (layer.self_attn.o_proj, layer.mlp.down_proj):
            output.weight /= (2 * config.num_hidden_layers) ** 0.5
    return model


def prompts(shape, jobs, round_):
    """New ones for each round, so that no cache helps."""
    rng = random.Random(f"{jobs} {round_}")
    ids = range(SHAPES[shape]["vocab_size"])
    return [rng.choices(ids, k=PROMPT_TOKENS) for _ in range(jobs)]
