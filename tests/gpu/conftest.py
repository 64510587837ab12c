"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter.

Triton chooses between the two as it is imported, so they run in a process of their own:
`make gpu-check`, or the targets of `make gpu`.
"""

import os

import pytest
import torch

from tests.gpu.interpreter import take_the_tuned_path
from tests.models.conftest import tiny  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--model", help="the folder that the workers of main_job.py serve")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session", autouse=True)
def _without_a_gpu(device):
    with pytest.MonkeyPatch.context() as patch:
        if device.type == "cpu":
            take_the_tuned_path(patch)
        yield


@pytest.fixture(autouse=True)
def _leave_a_spoilt_process():
    """After an illegal access, every CUDA call of a process fails. xdist starts another."""
    yield
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
