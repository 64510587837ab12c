"""Random weights in a real model's shape, and prompts for them."""

import random

import torch
import transformers

PROMPT_TOKENS = 128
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
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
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


def prompts(model, jobs, round_):
    """New ones for each turn, so that no cache helps."""
    rng = random.Random(f"{jobs} {round_}")
    return [rng.choices(range(model.config.vocab_size), k=PROMPT_TOKENS) for _ in range(jobs)]


def bytes_read(model, jobs, tokens):
    """What an average decoding step must read: the weights, and every job's keys and values."""
    config, embedding = model.config, model.get_input_embeddings().weight
    weights = sum(weight.nbytes for weight in model.parameters()) - embedding.nbytes
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return weights + jobs * (PROMPT_TOKENS + tokens / 2) * per_token * embedding.element_size()
