"""What needs a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {
    *("_prepare", "_attend", "_merge", "_add_and_norm", "_rotate_and_store", "_multiply"),
    *("_convolve", "_recur", "_gated_norm", "_grouped_product", "_choose", "_add_products"),
}
SHARED_MEMORY_OF_SMALLER_GPUS = 99 * 1024


def output_of(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    options = {"env": environment, "cwd": Path(__file__).parents[2], "text": True, "check": True}
    return subprocess.run([sys.executable, "-m", *arguments], stdout=-1, **options).stdout


@pytest.mark.without_gpu
@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles_at_load_and_never_again(capability):
    kernels = list(map(json.loads, output_of("tests.gpu.compile", capability).splitlines()))
    assert {kernel["kernel"] for kernel in kernels if kernel["bytes"]} == KERNELS
    for kernel in kernels:
        if kernel["kernel"] in ("_attend", "_grouped_product") and kernel["model"] != "gemma 2":
            assert kernel["tensor_cores"]
    assert {kernel["stage"] for kernel in kernels} == {"load"}
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY_OF_SMALLER_GPUS
