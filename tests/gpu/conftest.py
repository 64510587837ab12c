"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter.

They need no network, Redis or Celery. Triton chooses between the two as it is imported, so they
run in a process of their own: `make gpu-check`.
"""

import os

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from triton.runtime import interpreter

from lmworker.runtime.engines import fast_paths
from lmworker.runtime.engines.gpu import graphs
from tests.models.conftest import tiny  # noqa: F401


class Uncaptured:
    """A graph's stand-in: the same step on the same padded, static buffers, run afresh."""

    def record(self, step):
        return step


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session", autouse=True)
def _without_a_gpu(device):
    with pytest.MonkeyPatch.context() as patch:
        if device.type == "cpu":
            patch.setattr(fast_paths, "runs_triton", lambda device: True)
            patch.setattr(graphs, "Recorder", Uncaptured)
            _teach_bfloat16(patch)
        yield


def _teach_bfloat16(patch):
    """The interpreter keeps bfloat16 as integers, multiplies those, and converts slowly."""
    builder, tl = interpreter.InterpreterBuilder, interpreter.tl
    dot, cast = builder.create_dot, builder.cast_impl

    def convert(self, source, kind):
        if (source.dtype.scalar, kind.scalar) == (tl.bfloat16, tl.float32):
            data = (source.data.astype(np.uint32) << 16).view(np.float32)
        elif (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            data = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        else:
            return cast(self, source, kind)
        return interpreter.TensorHandle(data, kind.scalar)

    def widened_dot(self, a, b, *rest):
        return dot(self, convert(self, a, tl.float32), convert(self, b, tl.float32), *rest)

    patch.setattr(builder, "cast_impl", convert)
    patch.setattr(builder, "create_dot", widened_dot)
