"""Where a model runs, in which dtype, and how much memory is left there."""

from pathlib import Path

import psutil
import torch

from lmworker.errors import ConfigError

_CGROUP = Path("/sys/fs/cgroup")


def choose_device(name: str) -> torch.device:
    """The device for a setting, or an error if this machine lacks it."""
    if name == "auto":
        has_mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConfigError("device: MPS is not available on this machine")
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else f"torch {torch.__version__} lacks it"
        raise ConfigError(f"device: CUDA is not available ({cause}); use --device cpu or auto")
    index, count = device.index or 0, torch.cuda.device_count()
    if index >= count:
        raise ConfigError(f"device: there is no cuda:{index}, as CUDA shows {count} GPU(s)")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """The dtype for a setting. `auto` is the narrowest that the hardware computes in."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def memory_for_pool(device: torch.device) -> int:
    """Bytes that the KV pool may take. Main memory is shared with other programs."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0] * 0.8)
    return free_main_memory() // 4


def free_main_memory() -> int:
    """Bytes that this process could still take, within its container's limit."""
    return min(psutil.virtual_memory().available, _container_room())


def _container_room() -> int:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limit = _CGROUP / name
        if limit.exists() and (text := limit.read_text().strip()).isdecimal():
            return max(0, int(text) - psutil.Process().memory_info().rss)
    return 2**63
