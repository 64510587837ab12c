"""The commands for tenants: their limits, their keys and their usage."""

import json
import sys
from collections import Counter, defaultdict
from typing import Any

import click

from lmworker.cli.connecting import client_for, run_op
from lmworker.cli.flags import field_flags, given_fields, json_flag, settings_flags, take_settings
from lmworker.cli.tables import ListingGroup, table
from lmworker.journal.api_keys import ApiKeys, StoredKey
from lmworker.journal.usage import as_csv
from lmworker.protocol.tenants import AMOUNTS, Limits, Tenant
from lmworker.settings import ClientSettings

_LIMITS = list(Limits.__annotations__)


@click.group(cls=ListingGroup)
def tenants() -> None:
    """List the tenants, or change one's weight and limits."""


@tenants.command("list")
@json_flag
@settings_flags(ClientSettings)
def list_tenants(as_json: bool, **given: Any) -> None:
    """Show each tenant's jobs in the queue, its tokens and its limits."""
    with client_for(given) as client:
        found = client.tenants()
    if as_json:
        print(json.dumps({"tenants": [tenant.model_dump() for tenant in found]}))
    else:
        print(_tenants_table(found) if found else "No tenants.")


@tenants.command("set")
@click.argument("tenant")
@field_flags(Limits, _LIMITS)
@json_flag
@settings_flags(ClientSettings)
def set_limits(tenant: str, as_json: bool, **given: Any) -> None:
    """Set some of TENANT's limits. They take effect within a second, in the whole fleet."""
    with client_for(given) as client:
        if not (limits := given_fields(given)):
            raise click.UsageError("Give a limit, such as --weight or --max-running.")
        changed = client.set_limits(tenant, **limits)
    print(changed.model_dump_json() if as_json else _tenants_table([changed]))


@tenants.command("unset")
@click.argument("tenant")
@click.argument("limits", nargs=-1)
@json_flag
@settings_flags(ClientSettings)
def unset_limits(tenant: str, limits: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Take away some of TENANT's LIMITS, such as max_running, or with none named all of them."""
    names = [name.lower().replace("-", "_") for name in limits] or _LIMITS
    with client_for(given) as client:
        changed = client.set_limits(tenant, **dict.fromkeys(names))
    print(changed.model_dump_json() if as_json else _tenants_table([changed]))


@click.group(cls=ListingGroup)
def keys() -> None:
    """List, create, rotate and revoke the gateway's API keys."""


@keys.command("list")
@click.option("--tenant", help="Only this tenant's.")
@json_flag
@settings_flags(ClientSettings)
def list_keys(tenant: str | None, as_json: bool, **given: Any) -> None:
    """Show the keys, without their secrets."""
    settings = take_settings(ClientSettings, given)
    every_key = run_op(settings, ApiKeys(settings).all())
    found = [_shown(key) for key in every_key if tenant in (None, key.tenant)]
    if as_json:
        print(json.dumps({"keys": found}))
        return
    columns = ["id", "tenant", "name", "status", "created", "expires"]
    rows = [[key[column] or None for column in columns] for key in found]
    print(table([[column.upper() for column in columns], *rows]) if found else "No keys.")


@keys.command("create")
@click.argument("tenant")
@click.option("--name", "label", default="", help="A note on what the key is for.")
@json_flag
@settings_flags(ClientSettings)
def create_key(tenant: str, label: str, as_json: bool, **given: Any) -> None:
    """Print a new key for TENANT. Once there is a key, the gateway asks every caller for one."""
    settings = take_settings(ClientSettings, given)
    _print_new(*run_op(settings, ApiKeys(settings).create(tenant, label)), as_json)


@keys.command("rotate")
@click.argument("key_id")
@click.option("--grace", type=float, default=0, help="Seconds for which the old key works on (0).")
@json_flag
@settings_flags(ClientSettings)
def rotate_key(key_id: str, grace: float, as_json: bool, **given: Any) -> None:
    """Print a new key for the same tenant, and revoke the old one."""
    settings = take_settings(ClientSettings, given)
    _print_new(*run_op(settings, ApiKeys(settings).rotate(key_id, grace)), as_json)


@keys.command("revoke")
@click.argument("key_id")
@json_flag
@settings_flags(ClientSettings)
def revoke_key(key_id: str, as_json: bool, **given: Any) -> None:
    """Stop a key from working. Its tenant's jobs go on."""
    settings = take_settings(ClientSettings, given)
    key = run_op(settings, ApiKeys(settings).revoke(key_id))
    print(json.dumps(_shown(key)) if as_json else f"Revoked key {key.id} of {key.tenant}.")


@click.command()
@click.option("--tenant", help="Only this tenant's.")
@click.option("--since", metavar="TIME", help="From this day or hour on, such as 2027-01-01 (UTC).")
@click.option("--until", metavar="TIME", help="Up to, but not including, this day or hour.")
@click.option("--csv", "wants_csv", is_flag=True, help="Print CSV, with a row for each hour.")
@json_flag
@settings_flags(ClientSettings)
def usage(wants_csv: bool, as_json: bool, **given: Any) -> None:
    """Show the jobs and tokens that each tenant has used of each model, in all queues."""
    if wants_csv and as_json:
        raise click.UsageError("Give either --csv or --json.")
    with client_for(given) as client:
        used = client.usage(**given)
    if wants_csv or as_json:
        sys.stdout.write(as_csv(used) if wants_csv else used.model_dump_json() + "\n")
        return
    sums: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in used.rows:
        sums[row.tenant, row.model or "-"].update(row.model_dump(include=set(AMOUNTS)))
    rows = [[*names, *(sums[names][amount] for amount in AMOUNTS)] for names in sorted(sums)]
    heading = ["TENANT", "MODEL", "JOBS", "PROMPT", "CACHED", "GENERATED"]
    print(table([heading, *rows]) if rows else "No usage.")


COMMANDS = [tenants, keys, usage]


def _tenants_table(found: list[Tenant]) -> str:
    rows: list[list[object]] = [
        ["TENANT", "RUNNING", "WAITING", "TOKENS TODAY", "THIS MONTH", "LIMITS"]
    ]
    for each in found:
        limits = " ".join(f"{name}={value}" for name, value in each.limits.items())
        tokens = [each.tokens_today, each.tokens_this_month]
        rows.append([each.name, each.running, each.waiting, *tokens, limits or None])
    return table(rows)


def _shown(key: StoredKey) -> dict[str, Any]:
    fields = key.model_dump(mode="json", exclude={"sha256", "is_revoked"})
    return {**fields, "status": "active" if key.works else "revoked"}


def _print_new(key: StoredKey, text: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps({**_shown(key), "key": text}))
    else:
        click.echo(f"Key {key.id} of {key.tenant}. It is not shown again:", err=True)
        print(text)
