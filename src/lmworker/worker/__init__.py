"""The Celery worker. `celery -A lmworker.worker worker` finds its app here."""

import functools
import os
import sys
from typing import Any

from lmworker.errors import ConfigError
from lmworker.settings import Settings, check_environment
from lmworker.worker.celery_app import create_app


@functools.cache
def _app() -> Any:
    try:
        check_environment()
        return create_app(Settings.load({}))
    except ConfigError as error:
        print(f"Error: {error.message}", file=sys.stderr)
        raise SystemExit(os.EX_CONFIG) from None


def __getattr__(name: str) -> Any:
    # Made on first use, so that importing this package reads no settings.
    if name == "app":
        return _app()
    raise AttributeError(name)
