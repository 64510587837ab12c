"""Where a model runs, in which dtype, and how much memory is left there."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
from numpy.typing import NDArray

from lmworker.errors import ConfigError
from lmworker.host import gpus
from lmworker.host.diagnosis import size

log = logging.getLogger(__name__)

_CGROUP = Path("/sys/fs/cgroup")
_CONTEXT_BYTES = 600 * 2**20
"""About what CUDA itself takes for a process, outside torch's allocator."""
_CUDA_12_INDEX = "https://download.pytorch.org/whl/cu126"


def configure_allocator() -> None:
    """This must come before anything starts CUDA, which reads the variable once."""
    # Otherwise one live tensor pins a whole segment, and freed weights never reach the KV pool.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def choose_device(name: str) -> torch.device:
    """The device for a setting, or an error. A GPU becomes the calling thread's current one."""
    if name == "auto":
        has_mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
        if name == "cpu" and (fault := unusable_gpu()):
            log.warning("RUNNING ON THE CPU, though %s. Or set --device cpu to mean it", fault)
    if "," in name:
        raise ConfigError("the torch engine takes one GPU", field="device")
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConfigError("MPS is not available on this machine", field="device")
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else f"torch {torch.__version__} lacks it"
        advice = str(unusable_gpu() or "use --device cpu or auto")
        raise ConfigError(f"CUDA is not available ({cause})", field="device", hint=advice)
    index = device.index or 0
    count = torch.cuda.device_count()
    if index >= count:
        raise ConfigError(f"there is no cuda:{index}, as CUDA shows {count} GPU(s)", field="device")
    torch.cuda.set_device(index)
    # cuDNN's attention builds a plan for each new shape, and a sequence has a new length at
    # every step. This switch holds for the whole process, so also for the vision tower.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


def unusable_gpu() -> gpus.GpuFault | None:
    """Why torch cannot use a GPU that this host has, and the fix. None if there is no such GPU."""
    if torch.cuda.is_available() or not (sign := gpus.signs()):
        return None
    cuda = torch.version.cuda
    listed = gpus.listed()
    if not listed:
        cause = "finds no driver"
        fix = "mend nvidia-smi, or start the container with --gpus all"
        fix += "" if cuda else ", and install a build of torch for CUDA"
    elif not cuda:
        cause = "is built without CUDA"
        fix = _torch_for(listed[0])
    elif not listed[0].runs_cuda(cuda):
        cause = f"needs driver {gpus.least_driver(cuda)} or later for CUDA {cuda}"
        fix = _torch_for(listed[0])
    else:
        cause = f"cannot start CUDA {cuda}"
        fix = "restart the host if its driver has changed, or update it"
    return gpus.GpuFault(
        f"this host has a GPU ({sign}), but torch {torch.__version__} {cause}", fix
    )


def _torch_for(gpu: gpus.Gpu) -> str:
    """How to get a build of torch that works with a GPU's driver. PyPI's is for CUDA 13."""
    install = "pip install --force-reinstall torch"
    if gpu.runs_cuda("13"):
        return f"{install}, from PyPI"
    update = f"update the driver to {gpus.least_driver('13')} or later"
    if gpu.runs_cuda("12"):
        return f"{install} --index-url {_CUDA_12_INDEX}, or {update} and take PyPI's"
    return f"{update}, and take torch from PyPI"


def choose_dtype(name: str, device: torch.device, on_native_kernels: bool = False) -> torch.dtype:
    """The dtype for a setting. `auto` is the narrowest that the kernels are fast in."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        is_slow = emulates(torch.bfloat16) and not on_native_kernels
        return torch.float32 if is_slow else torch.bfloat16
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def emulates(dtype: torch.dtype) -> bool:
    """Whether torch's CPU kernels are slow in a dtype, as the processor does not have it."""
    return dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported()


def staged(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A host tensor in a form that a device can copy while the host goes on."""
    return values.pin_memory() if device.type == "cuda" else values


def upload(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Send an array to a device. On CUDA, this does not wait for the work that is queued there."""
    return staged(torch.from_numpy(values), device).to(device, non_blocking=device.type == "cuda")


def free_memory(device: torch.device) -> int:
    """Bytes that a device has left. What torch keeps for reuse counts as taken."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        room = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return max(0, min(room, free_main_memory()))
    return free_main_memory()


def keep_within(device: torch.device, share: float | None) -> None:
    """Have torch refuse to take more than a share of a GPU, which leaves the rest to others."""
    if share and device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(max(0.0, share - _CONTEXT_BYTES / total), device)


def room_in_share(device: torch.device, share: float | None) -> int:
    """Bytes that this process may still take of a device. Raises if it is past its share."""
    if share is None:
        return sys.maxsize
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        used = torch.cuda.memory_reserved(device) + _CONTEXT_BYTES
    else:
        total = min(psutil.virtual_memory().total, _container_limit())
        memory = psutil.Process().memory_info()
        used = memory.rss - getattr(memory, "shared", 0)  # mapped files can be dropped
    allowed = int(share * total)
    if used >= allowed:
        raise ConfigError(
            f"{share:g} of the device is {size(allowed)}, and the model takes {size(used)}",
            field="memory_share",
        )
    return allowed - used


def free_main_memory() -> int:
    """Bytes that this process could still take, within its container's limit."""
    in_container = max(0, _container_limit() - psutil.Process().memory_info().rss)
    return min(psutil.virtual_memory().available, in_container)


def _container_limit() -> int:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limit = _CGROUP / name
        if limit.exists() and (text := limit.read_text().strip()).isdecimal():
            return int(text)
    return 2**63
