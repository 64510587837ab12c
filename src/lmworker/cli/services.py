"""The commands that run until they are stopped. Each imports what it needs only when it runs."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from lmworker.cli.flags import settings_flags, take_settings
from lmworker.cli.quick_exit import QuickExit
from lmworker.errors import ConfigError, Unavailable
from lmworker.host import logs
from lmworker.settings import (
    FlowerSettings,
    GatewaySettings,
    MetricsSettings,
    ServiceSettings,
    Settings,
    UpSettings,
)
from lmworker.settings.client import shared_values

log = logging.getLogger(__name__)


@click.command()
@settings_flags(Settings)
def worker(**given: Any) -> None:
    """Run one worker in the foreground. SIGTERM or Ctrl-C drains it; a second one hurries it."""
    config = given["config"]
    settings = take_settings(Settings, given)
    if "model" not in settings.model_fields_set and "models" in shared_values(config):
        raise ConfigError("is for lmworker up, as a worker loads one model", field="models")
    leaving = QuickExit()
    from lmworker.worker.celery_app import create_app

    process = create_app(settings).Worker(loglevel="WARNING")
    process.start()
    leaving.exit(process.exitcode or os.EX_OK)


@click.command()
@settings_flags(UpSettings)
def up(**given: Any) -> None:
    """Keep a worker running on each GPU, or on the CPU. With no Redis URL, start a Redis too."""
    settings = take_settings(UpSettings, given)
    with _serving("up", settings):
        from lmworker.fleet.up import up

        sys.exit(up(settings))


@click.command()
@settings_flags(FlowerSettings, own="flower_")
def flower(**given: Any) -> None:
    """Serve Flower, to watch and steer the workers in a browser."""
    settings = take_settings(FlowerSettings, given)
    with _serving("flower", settings):
        from lmworker.worker.flower import serve

        serve(settings)


@click.command()
@settings_flags(MetricsSettings, own="metrics_")
def metrics(**given: Any) -> None:
    """Serve the whole fleet's metrics to Prometheus."""
    settings = take_settings(MetricsSettings, given)
    with _serving("metrics", settings):
        from lmworker.fleet.metrics import serve

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(os.EX_OK))
        serve(settings)
        signal.pause()


@click.command()
@settings_flags(GatewaySettings, own="gateway_")
def gateway(**given: Any) -> None:
    """Serve the queues over HTTP: OpenAI's and Anthropic's APIs, and lmworker's own jobs."""
    settings = take_settings(GatewaySettings, given)
    with _serving("gateway", settings):
        from lmworker.gateway.server import serve

        serve(settings)


COMMANDS = [worker, up, flower, metrics, gateway]


@contextmanager
def _serving(name: str, settings: ServiceSettings) -> Iterator[None]:
    """A failure to start goes to the log, and gives the exit code that a worker would."""
    logs.configure(settings, name)
    try:
        yield
    except ModuleNotFoundError as error:
        log.error("%s needs %s: pip install 'lmworker[%s]'", name, error.name, name)
        sys.exit(os.EX_CONFIG)
    except (ConfigError, Unavailable) as error:
        log.error("%s", error.message)
        sys.exit(os.EX_CONFIG if isinstance(error, ConfigError) else os.EX_UNAVAILABLE)
