import pytest

from lmworker.testing import ScriptedWorker
from tests.support.receiver import WEBHOOKS, Receiver


@pytest.fixture
def model(server):
    """The public scripted worker, on a real Redis."""
    with ScriptedWorker(redis_url=server.url) as worker:
        yield worker


@pytest.fixture(scope="module")
def served(tmp_path_factory, request):
    """A module's `GATEWAY` has any settings for it."""
    from tests.support.sdks import Served  # the oldest libraries lack the SDKs

    with Served(
        tmp_path_factory.mktemp("served"), **getattr(request.module, "GATEWAY", {})
    ) as made:
        yield made


@pytest.fixture
def scripted(served):
    """The scripted worker behind `served`, with nothing left in Redis by earlier tests."""
    served.redis.flushall()
    with ScriptedWorker(redis_url=served.server.url, max_context=2000, **WEBHOOKS) as worker:
        yield worker


@pytest.fixture
def api(served):
    from tests.support.sdks import openai_for

    with openai_for(served.gateway) as client:
        yield client


@pytest.fixture
def receiver():
    with Receiver() as made:
        yield made
