"""An exit that leaves the interpreter's teardown out.

With a model loaded, the teardown takes seconds and frees only what the system takes back anyway.
At its end, Triton's bindings (nanobind) print a page of the objects that are still referred to.
"""

import atexit
import logging
import os
import sys
from contextlib import suppress
from typing import NoReturn


class QuickExit:
    """Exit handlers run last first, so those registered after this is made still run."""

    def __init__(self) -> None:
        self._code: int | None = None
        atexit.register(self._leave)

    def exit(self, code: int) -> NoReturn:
        """As `sys.exit`."""
        self._code = code
        sys.exit(code)

    def _leave(self) -> None:
        if self._code is None:
            return
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):  # it may be closed
                stream.flush()
        os._exit(self._code)
