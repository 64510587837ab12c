import functools

import pytest

from tests.support.models import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, by its name in TINY."""

    @functools.cache
    def folder(name, **changes):
        return save_tiny(name, tmp_path_factory.mktemp(name), **changes)

    return folder
