import pytest

from tests.support.fleet import Fleet
from tests.support.servers import RedisServer


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One Redis and one scripted worker, for the tests of a module that disturb neither."""
    folder = tmp_path_factory.mktemp("served")
    server = RedisServer(folder / "redis")
    fleet = Fleet(server.url, folder)
    fleet.redis = server.client
    fleet.worker(step=0.005)
    yield fleet
    fleet.close()
    server.kill()
