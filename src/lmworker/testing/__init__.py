"""For your own tests: a worker that says what it is told to, with no model and no Redis server."""

from lmworker.testing.worker import ScriptedWorker

__all__ = ["ScriptedWorker"]
