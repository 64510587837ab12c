"""`lmworker models`."""

import json
import re
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import click

from lmworker.cli.connecting import run_op
from lmworker.cli.flags import Command, json_flag, settings_flags, take_settings
from lmworker.cli.tables import ListingGroup, table
from lmworker.errors import NotFound
from lmworker.journal import names, worker_registry
from lmworker.protocol.names import LOTS, Route
from lmworker.protocol.reports import FleetStatus
from lmworker.settings import ClientSettings, Settings
from lmworker.transport.connection import Connection
from lmworker.transport.steps import Op

_POLL_SECONDS = 0.25


class _Share(click.ParamType):  # type: ignore[type-arg]
    name = "share"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        found = re.fullmatch(r"([0-9]{0,9}[.,]?[0-9]{1,9}) ?(%?)", value.strip())
        share = float(found[1].replace(",", ".")) / (100 if found[2] else 1) if found else 0
        if not 0 < round(share * LOTS) < LOTS:
            self.fail("should be above 0 and below all, such as 10% or 0.1", param, ctx)
        return share


def _change_flags(command: Command) -> Command:
    for decorate in (
        settings_flags(ClientSettings),
        json_flag,
        click.option(
            "--wait/--no-wait", default=True, help="Wait until the old workers can stop (yes)."
        ),
        click.option("--force", is_flag=True, help="Even if the queue has no worker."),
    ):
        command = decorate(command)
    return command


@click.group(cls=ListingGroup)
def models() -> None:
    """List the model names, or change the queues that they point at."""


@models.command("list")
@json_flag
@settings_flags(ClientSettings)
def list_names(as_json: bool, **given: Any) -> None:
    """Show each name's queues, with their workers and their work."""
    settings = take_settings(ClientSettings, given)
    fleet = run_op(settings, worker_registry.fleet_status(settings.queue))
    if as_json:
        print(json.dumps({"models": [_describe(fleet, name) for name in sorted(fleet.names)]}))
    else:
        print(names_table(fleet) or "No names. A worker announces one with --model-name.")


@models.command()
@click.argument("name")
@click.argument("target", metavar="QUEUE")
@_change_flags
def point(name: str, target: str, **given: Any) -> None:
    """Send all of NAME's jobs to QUEUE, with those that are waiting. A new NAME is created."""
    Settings.alone({"model_name": name, "queue": target})
    _change(name, target, lambda prefix: names.point(prefix, name, target), **given)


@models.command()
@click.argument("name")
@click.argument("target", metavar="QUEUE")
@click.argument("share", type=_Share())
@_change_flags
def split(name: str, target: str, share: float, **given: Any) -> None:
    """Send a SHARE of NAME's jobs to QUEUE, such as 10%. The rest go where they did."""
    Settings.alone({"queue": target})
    _change(name, target, lambda prefix: names.split(prefix, name, target, share), **given)


@models.command()
@click.argument("name")
@_change_flags
def rollback(name: str, **given: Any) -> None:
    """End NAME's split. If it has none, point it at the queue that it had before."""
    _change(name, None, lambda prefix: names.roll_back(prefix, name), **given)


@models.command()
@click.argument("name")
@json_flag
@settings_flags(ClientSettings)
def remove(name: str, as_json: bool, **given: Any) -> None:
    """Forget NAME. New requests for it are refused, and its waiting jobs stay where they are."""
    settings = take_settings(ClientSettings, given)
    run_op(settings, names.remove(settings.key_prefix, name))
    print(json.dumps({"removed": name}) if as_json else f"Removed {name}.")
    fleet = run_op(settings, worker_registry.workers())
    if any(each.model_name == name for each in fleet.workers):
        click.echo("It comes back if a worker starts with that --model-name.", err=True)


def names_table(fleet: FleetStatus) -> str:
    """A row for each queue of each name, or nothing."""
    rows: list[list[object]] = [["NAME", "QUEUE", "SHARE", "WORKERS", "WAITING", "MODEL"]]
    for name in sorted(fleet.names):
        for each in _describe(fleet, name)["queues"]:
            share = f"{100 * each['share']:g}%"
            load = [each["workers"], each["waiting"]]
            rows.append([name, each["queue"], share, *load, ", ".join(each["models"]) or None])
    return table(rows) if fleet.names else ""


def _describe(fleet: FleetStatus, name: str) -> dict[str, Any]:
    route = fleet.names[name]
    depths = {queue.name: queue.depth for queue in fleet.queues}
    queues = []
    for queue, share in route.shares.items():
        asleep = {each.model for each in fleet.sleeping if each.queue == queue}
        served = sorted({each.model for each in fleet.on(queue)} | asleep)
        load = {"workers": len(fleet.on(queue)), "waiting": depths.get(queue, 0)}
        queues.append({"queue": queue, "share": share, **load, "models": served})
    return {"name": name, "queues": queues, "previous": route.previous and route.previous.queue}


def _change(
    name: str,
    target: str | None,
    change: Callable[[str], Op[Route | None]],
    *,
    force: bool,
    wait: bool,
    as_json: bool,
    **given: Any,
) -> None:
    settings = take_settings(ClientSettings, given)

    def say(text: str) -> None:
        click.echo(text, err=as_json)

    connection = Connection(settings.redis_url, settings.key_prefix, settings.redis_wait)
    with closing(connection):

        def look() -> FleetStatus:
            return connection.run(worker_registry.fleet_status(settings.queue))

        fleet = look()
        if target is None and name in fleet.names:
            target = fleet.names[name].after_a_rollback
        if target and not force and not fleet.is_served(target):
            hint = "start one first, or give --force and let the jobs wait"
            raise NotFound(f"the queue {target} has no worker", hint=hint)
        old = connection.run(change(settings.key_prefix))
        moved = connection.run(names.follow())
        fleet = look()
        shares = fleet.names[name].shares
        where = " and ".join(f"{queue} ({100 * share:g}%)" for queue, share in shares.items())
        say(f"{name} points at {where}. {moved} waiting jobs have followed it.")
        for queue in shares:
            if not fleet.is_served(queue):
                say(f"The queue {queue} has no worker, so its jobs wait until one starts.")
        left = sorted(old.shares.keys() - shares.keys()) if old else []
        can_stop = [queue for queue in left if _drains(queue, look, wait, say)]
        if as_json:
            print(json.dumps({**_describe(look(), name), "moved": moved, "can_stop": can_stop}))


def _drains(
    queue: str, look: Callable[[], FleetStatus], wait: bool, say: Callable[[str], None]
) -> bool:
    """Say when a queue's workers can stop, or why they cannot."""
    has_spoken = False
    while True:
        fleet = look()
        jobs = sum(q.depth + q.text_depth + q.running for q in fleet.queues if q.name == queue)
        if others := [name for name, route in fleet.names.items() if queue in route.shares]:
            say(f"Keep the workers of {queue}: {', '.join(others)} still points at it.")
            return False
        if not jobs:
            say(f"The workers of {queue} can stop.")
            return True
        if not fleet.is_served(queue):
            say(f"The queue {queue} has {jobs} jobs left, and no worker. Start one to end them.")
            return False
        if not has_spoken:
            say(f"The queue {queue} has {jobs} jobs left, so its workers must go on for now.")
            has_spoken = True
        if not wait:
            return False
        time.sleep(_POLL_SECONDS)
