"""Install the clients, and run them against the gateway. Arguments go to pytest."""

import sys

import pytest

from tests.clients.environment import SOURCES, install

install()
sys.exit(pytest.main([str(SOURCES / "test_clients.py"), *sys.argv[1:]]))
