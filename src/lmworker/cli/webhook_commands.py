"""`lmworker webhooks`."""

import json
from typing import Any

import click

from lmworker.cli.connecting import client_for, run_op
from lmworker.cli.flags import json_flag, settings_flags, take_settings
from lmworker.cli.tables import ListingGroup, table
from lmworker.errors import NotFound
from lmworker.journal.webhooks import resend
from lmworker.settings import ClientSettings


@click.group(cls=ListingGroup)
def webhooks() -> None:
    """List the webhooks that have not arrived, or send them again."""


@webhooks.command("list")
@click.option("--tenant", help="Only this tenant's.")
@click.option(
    "--status", type=click.Choice(["pending", "given_up"]), help="Only those with this status."
)
@json_flag
@settings_flags(ClientSettings)
def list_webhooks(as_json: bool, **given: Any) -> None:
    """Show the webhooks that are still tried or were given up, newest first."""
    with client_for(given) as client:
        found = client.webhooks(**given)
    if as_json:
        print(json.dumps({"webhooks": [each.model_dump(mode="json") for each in found]}))
        return
    rows: list[list[object]] = [["ID", "TYPE", "SUBJECT", "TENANT", "STATUS", "ATTEMPTS", "ERROR"]]
    for each in found:
        outcome = [each.status, each.attempts, each.last_error]
        rows.append([each.id, each.type, each.subject, each.tenant, *outcome])
    print(table(rows) if found else "No webhooks are pending or given up.")


@webhooks.command()
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every one that was given up.")
@click.option("--tenant", help="All those of this tenant.")
@json_flag
@settings_flags(ClientSettings)
def retry(
    ids: tuple[str, ...], everything: bool, tenant: str | None, as_json: bool, **given: Any
) -> None:
    """Give webhooks that were given up another day of attempts."""
    if bool(ids) == (everything or tenant is not None):
        raise click.UsageError("Give either ids or --all or --tenant.")
    settings = take_settings(ClientSettings, given)
    retried = [each.id for each in run_op(settings, resend(settings, set(ids), tenant))]
    print(json.dumps({"retried": retried}) if as_json else f"Retrying {len(retried)}.")
    if unknown := set(ids) - set(retried):
        raise NotFound(f"no webhook with the id {min(unknown)[:64]!a} has been given up")
