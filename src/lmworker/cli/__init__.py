"""The `lmworker` command."""

import io
import os
import sys
from typing import Any

import click

from lmworker.cli import (
    client_commands,
    encoder_commands,
    inspection,
    job_commands,
    services,
    tenant_commands,
)
from lmworker.cli.batch import batch
from lmworker.cli.model_commands import models
from lmworker.cli.run import run
from lmworker.cli.webhook_commands import webhooks
from lmworker.errors import ConfigError, Error
from lmworker.settings import check_environment

_INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Turn each of our errors into one line and an exit code."""
        if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes more than a locale may hold
            sys.stdout.reconfigure(encoding="utf-8")
        try:
            check_environment()
            return super().invoke(ctx)
        except Error as error:
            is_setting = isinstance(error, ConfigError)
            click.echo(f"Error: {error.message if is_setting else error}", err=True)
            sys.exit(os.EX_CONFIG if is_setting else 1)
        except KeyboardInterrupt:
            click.echo(err=True)
            sys.exit(_INTERRUPTED)


@click.group(
    cls=_Commands,
    commands=[
        run,
        batch,
        webhooks,
        models,
        *services.COMMANDS,
        *inspection.COMMANDS,
        *client_commands.COMMANDS,
        *encoder_commands.COMMANDS,
        *job_commands.COMMANDS,
        *tenant_commands.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="lmworker")
def main() -> None:
    """A job-queue worker for language models.

    A setting comes from its flag, else LMWORKER_<NAME>, else the TOML file given with --config.
    """
