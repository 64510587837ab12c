"""Folders that hold what a checkpoint says of itself, and none of its weights."""

import json

from transformers import LlamaConfig

from tests.support.models import tiny_tokenizer

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
COMPRESSED_TENSORS = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {**_INT8, "strategy": "channel", "dynamic": False},
            "input_activations": {**_INT8, "strategy": "token", "dynamic": True},
        }
    },
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def without_weights(folder, **stated):
    """Whatever gets as far as loading its weights fails in another way than a check before it."""
    LlamaConfig(num_hidden_layers=2).save_pretrained(folder)
    edit_config(folder, **stated)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
