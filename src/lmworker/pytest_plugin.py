"""The `scripted_worker` fixture. pytest loads this wherever lmworker is installed."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from lmworker.testing import ScriptedWorker


@pytest.fixture
def scripted_worker(monkeypatch: pytest.MonkeyPatch) -> Iterator["ScriptedWorker"]:
    """A new `lmworker.testing.ScriptedWorker`, which any `Client()` then finds."""
    try:
        from lmworker.testing import ScriptedWorker
    except ModuleNotFoundError as error:
        pytest.fail(f"scripted_worker needs {error.name}: pip install 'lmworker[testing]'")
    with ScriptedWorker() as worker:
        found = {"REDIS_URL": worker.url, "QUEUE": worker.queue, "KEY_PREFIX": "lmworker"}
        for name, value in found.items():
            monkeypatch.setenv(f"LMWORKER_{name}", value)
        yield worker
