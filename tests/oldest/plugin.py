"""For `make test-oldest`, whose tests run on old libraries while their workers run on new ones."""

from tests.support import fleet


def pytest_addoption(parser):
    parser.addoption("--worker-python", required=True, help="the Python that runs the workers")


def pytest_configure(config):
    fleet.SCRIPTED[0] = config.getoption("--worker-python")
