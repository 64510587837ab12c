"""The most tokens a second that a device's memory allows."""

import time

import torch
import transformers

from benchmarks.gpu.figures import PROMPT_TOKENS
from benchmarks.gpu.models import DEVICE, SHAPES


def bandwidth():
    """Bytes a second, and where that comes from. A GPU is held to its rating, not to a copy."""
    copied = _copy_bandwidth()
    if DEVICE.type != "cuda":
        return copied, f"the CPU, on which a copy moves {copied / 1e9:,.0f} GB/s"
    gpu = torch.cuda.get_device_properties(DEVICE)
    transfers_a_second = 2 * gpu.memory_clock_rate * 1000  # kHz, at double data rate
    rated = transfers_a_second * gpu.memory_bus_width / 8
    return rated, f"{gpu.name}, rated at {rated / 1e9:,.0f} GB/s; a copy moves {copied / 1e9:,.0f}"


def bytes_read(shape, jobs, tokens):
    """What an average decoding step must read: the weights, and every job's keys and values."""
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    embedding = model.get_input_embeddings().weight
    weights = sum(weight.nbytes for weight in model.parameters()) - embedding.nbytes
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return weights + jobs * (PROMPT_TOKENS + tokens / 2) * per_token * embedding.element_size()


def _copy_bandwidth(copies=10):
    size = 2**30 if DEVICE.type == "cuda" else 2**24
    source = torch.ones(size, dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()  # waits for the device
        seconds.append(time.perf_counter() - began)
    return 2 * copies * size / min(seconds)
