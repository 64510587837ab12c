import pytest

from tests.support.fleet import Fleet
from tests.support.servers import RedisServer


@pytest.fixture(scope="module")
def served(tmp_path_factory, request):
    """One Redis and one scripted worker, for the tests of a module that disturb neither."""
    folder = tmp_path_factory.mktemp("served")
    server = RedisServer(folder / "redis")
    fleet = Fleet(server.url, folder)
    request.addfinalizer(server.kill), request.addfinalizer(fleet.close)
    fleet.redis = server.client
    fleet.worker(step=0.005)
    return fleet
