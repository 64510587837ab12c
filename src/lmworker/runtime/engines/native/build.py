"""Compiles the forward pass at its first call, and keeps the result on disk."""

import contextlib
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from lmworker.runtime.engines.native import team
from lmworker.runtime.engines.native.forward import Pass, forward

log = logging.getLogger(__name__)
_launch = team.on_every_thread(forward)


def _cached() -> Callable[[int, int, Pass], int]:
    # Numba's cache notices a change only to this file, and to the function's closure.
    files = sorted(Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
    version = int.from_bytes(digest[:7])

    def run(launcher: int, threads: int, work: Pass) -> int:
        _launch(launcher, threads, work)
        return version

    dispatcher: Any = numba.njit(run, nogil=True)
    with contextlib.suppress(RuntimeError):  # there is no folder that it may write to
        dispatcher.enable_caching()
    return dispatcher  # type: ignore[no-any-return]


run_pass = _cached()


class _Notice(event.Listener):
    def on_start(self, compiling: Any) -> None:
        if compiling.data["dispatcher"] is run_pass:
            log.warning("Compiling kernels for this processor. Later starts skip this.")

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Notice())
