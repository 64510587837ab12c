"""Describes the machine, and fails if it lacks the device: `... machine cuda|cpu`."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys

import torch


def describe_gpu():
    gpu = torch.cuda.get_device_properties(0)
    free, total = torch.cuda.mem_get_info()
    memory = f"{free / 2**30:.0f} of {total / 2**30:.0f} GiB free"
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}, {memory}"


def main(device):
    print(f"Python {platform.python_version()}, on {len(os.sched_getaffinity(0))} cores")
    for name in ("torch", "triton", "transformers", "numpy"):
        print(name, importlib.metadata.version(name))
    if redis := shutil.which("redis-server"):
        print(redis, end=": ", flush=True)
        subprocess.run([redis, "--version"], check=False)
    else:
        print("There is no redis-server, which gpu-job and gpu-bench need.")
    for module in ("lmworker.worker.celery_app", "llguidance"):
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            sys.exit(f"{error.name} is missing. Carry build/gpu-wheels, from `make gpu-wheels`.")
    if device == "cpu":
        print("This is a rehearsal on the CPU, under Triton's interpreter.")
    elif torch.cuda.is_available():
        print(describe_gpu())
    else:
        sys.exit("torch sees no GPU. `make gpu-rehearsal` runs these targets on the CPU.")


if __name__ == "__main__":
    main(sys.argv[1])
