"""The commands that look at a fleet or a host."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import click

from lmworker.cli.flags import json_flag, settings_flags, take_settings
from lmworker.cli.model_commands import names_table
from lmworker.cli.tables import table
from lmworker.errors import ConfigError, Unavailable
from lmworker.fleet.doctor import diagnoses
from lmworker.host import health as probe
from lmworker.journal import worker_registry
from lmworker.protocol.reports import FleetStatus
from lmworker.settings import ClientSettings, Settings, UpSettings
from lmworker.transport.connection import Connection

_WATCH_SECONDS = 1
_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}
_FOR_METRICS = {"workers": {"__all__": {"counters", "histograms"}}}


@click.command()
@click.option("--watch", is_flag=True, help="Look again every second, until Ctrl-C.")
@json_flag
@settings_flags(ClientSettings)
def status(watch: bool, as_json: bool, **given: Any) -> None:
    """Show every worker, queue, name and adapter, and warn of what needs seeing to."""
    settings = take_settings(ClientSettings, given)
    connection = Connection(settings.redis_url, settings.key_prefix, patience=0)
    while True:
        try:
            fleet = connection.run(worker_registry.fleet_status(settings.queue))
            shown = {**fleet.model_dump(exclude=_FOR_METRICS), "warnings": fleet.warnings()}
            text = json.dumps(shown) if as_json else _tables(fleet, settings.queue)
        except Unavailable as error:
            if not (watch and connection.retry_policy.reached):
                raise
            text = json.dumps({"error": error.message}) if as_json else error.message
        if watch and not as_json:
            click.clear()
        click.echo(text)
        if not watch:
            return
        time.sleep(_WATCH_SECONDS)


@click.command()
@json_flag
@settings_flags(UpSettings)
def doctor(as_json: bool, **given: Any) -> None:
    """Check Redis, the GPUs and the model's size, and say how to mend each. Exits 1 on a fail."""
    found = []
    for diagnosis in diagnoses(take_settings(UpSettings, given)):
        found.append(diagnosis)
        if not as_json:
            verdict = click.style(f"{diagnosis.verdict:5}", fg=_COLOURS[diagnosis.verdict])
            click.echo(f"{verdict} {diagnosis.topic}: {diagnosis.text}")
            if diagnosis.fix:
                click.echo(f"      {diagnosis.fix}")
    if as_json:
        click.echo(json.dumps({"findings": [diagnosis._asdict() for diagnosis in found]}))
    has_failed = any(diagnosis.verdict == "fail" for diagnosis in found)
    sys.exit(1 if has_failed else 0)


@click.command()
@click.option("--live", is_flag=True, help="Also exit 0 while it waits, loads or drains.")
@click.option("--health-file", metavar="FILE", help="The worker's setting of that name.")
@click.option("--config", type=Path, metavar="FILE", help="A TOML file of settings.")
def health(live: bool, health_file: str | None, config: Path | None) -> None:
    """Print the state of this host's worker, and exit 0 if it is serving."""
    path = Settings.load({"health_file": health_file}, config).health_file
    if not path:
        raise ConfigError("set it, for the worker and for this command", field="health_file")
    state = probe.read(path.expanduser())
    click.echo(state)
    healthy_states = probe.ALIVE if live else probe.SERVING
    sys.exit(0 if state in healthy_states else 1)


COMMANDS = [status, doctor, health]


def _tables(fleet: FleetStatus, own_queue: str) -> str:
    workers = [["WORKER", "QUEUE", "STATE", "MODEL", "DEVICE", "JOBS", "KV", "TOKENS/S"]]
    for each in fleet.workers:
        use = "-" if each.kv_usage is None else f"{each.kv_usage:.0%}"
        load = [f"{each.running}/{each.capacity}", use, f"{each.tokens_per_second:.1f}"]
        workers.append([each.name, each.queue, each.state, each.model, each.location, *load])
    queues = [["QUEUE", "WORKERS", "WAITING", "TEXT TASKS", "OLDEST WAIT", "NEEDS"]]
    for queue in fleet.queues:
        counts = [len(fleet.on(queue.name)), queue.depth, queue.text_depth]
        if any(counts) or queue.name == own_queue:
            wait = f"{queue.oldest_wait_seconds:.0f} s" if queue.depth else "-"
            queues.append([queue.name, *map(str, counts), wait, str(queue.workers_needed)])
    warnings = "\n".join(click.style(f"Warning: {text}.", "yellow") for text in fleet.warnings())
    parts = [table(workers) if fleet.workers else "No workers.", table(queues)]
    parts += [names_table(fleet), _sleeping_table(fleet), _adapters_table(fleet), warnings]
    return "\n\n".join(filter(None, parts))


def _sleeping_table(fleet: FleetStatus) -> str:
    rows = [[each.name, each.queue, each.state, each.host] for each in fleet.sleeping]
    return table([["SLEEPING MODEL", "QUEUE", "STATE", "HOST"], *rows]) if rows else ""


def _adapters_table(fleet: FleetStatus) -> str:
    found = sorted({(each.queue, name) for each in fleet.workers for name in each.adapters})
    rows: list[list[object]] = [["ADAPTER", "QUEUE", "WORKERS", "LOADED IN"]]
    for queue, name in found:
        holders = [each.adapters[name] for each in fleet.on(queue) if name in each.adapters]
        rows.append([name, queue, len(holders), sum(holders)])
    return table(rows) if found else ""
