import pytest

from lmworker.testing import ScriptedWorker


@pytest.fixture
def model(server):
    """The public scripted worker, on a real Redis."""
    with ScriptedWorker(redis_url=server.url) as worker:
        yield worker
