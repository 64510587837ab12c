"""`lmworker worker`."""

import sys
from typing import Any

import click

from lmworker.cli.flags import settings_flags, take_settings
from lmworker.settings import Settings


@click.command()
@settings_flags(Settings)
def worker(**given: Any) -> None:
    """Run one worker in the foreground. SIGTERM or Ctrl-C drains it; a second one hurries it."""
    settings = take_settings(Settings, given)
    from lmworker.worker.celery_app import create_app  # the other commands start faster without

    process = create_app(settings).Worker(loglevel="WARNING")
    process.start()
    sys.exit(process.exitcode)
