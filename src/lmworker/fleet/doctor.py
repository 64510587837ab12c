"""Checks of a set-up. None of them changes anything, or loads any weights."""

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from redis.exceptions import RedisError

from lmworker.errors import ConfigError, Error, Unavailable
from lmworker.fleet.permissions import permission_diagnoses
from lmworker.host import gpu_claims
from lmworker.host.diagnosis import Diagnosis, size
from lmworker.settings import ClientSettings, UpSettings
from lmworker.transport.connection import Connection
from lmworker.transport.steps import Command, Op, ping

_OLDEST = (6, 2)
_NEARLY_FULL = 0.8


def diagnoses(settings: UpSettings) -> Iterator[Diagnosis]:
    """Each check's result, as it comes."""
    if "redis_url" not in settings.model_fields_set:
        settings = settings.model_copy(update={"redis_url": settings.local_redis_url})
    yield from redis_diagnoses(settings)
    for model in settings.each_model():
        if settings.models:
            yield Diagnosis(
                "Name", "ok", f"{model.model_name or model.model} is on the queue {model.queue}"
            )
        yield from _model_diagnoses(model)


def _model_diagnoses(settings: UpSettings) -> Iterator[Diagnosis]:
    try:
        from lmworker.runtime.preflight import doctor, gpu_count

        if (count := gpu_count.gpus_per_worker(settings)) > 1:
            settings = settings.model_copy(update={"gpus_per_worker": count})
        groups = gpu_claims.groups(settings)
        yield from doctor.diagnoses(settings, groups, 1 if groups else settings.workers or 1)
    except ModuleNotFoundError as error:
        fix = "Run: pip install 'lmworker[worker]'"
        yield Diagnosis("Packages", "fail", f"a worker needs {error.name}", fix)
    except ConfigError as error:
        yield Diagnosis("Settings", "fail", error.message, "Change that setting.")


def redis_diagnoses(settings: ClientSettings) -> Iterator[Diagnosis]:
    """Check Redis. Its settings are read from INFO, as managed servers forbid CONFIG."""
    try:
        connection = Connection(settings.redis_url, settings.key_prefix, patience=0)
        connection.run(ping())
    except Error as error:
        fix = "Start it, or set redis_url. With no URL, `lmworker up` starts one."
        yield Diagnosis("Redis", "fail", error.message, fix)
        with suppress(RedisError, Error):  # Redis may be there, and refuse this user even a ping
            yield from (each for each in permission_diagnoses(settings) if each.verdict == "fail")
        return
    with closing(connection):
        yield Diagnosis("Redis", "ok", f"answers at {connection.address}")
        try:
            facts = connection.run(info())
        except Unavailable as error:
            fix = "Check by hand that it has appendonly yes and maxmemory-policy noeviction."
            yield Diagnosis("Redis version", "warn", error.message, fix)
        else:
            yield from judge(facts)
        yield from _access_diagnoses(connection, settings)


def _access_diagnoses(connection: Connection, settings: ClientSettings) -> Iterator[Diagnosis]:
    try:
        found = permission_diagnoses(settings)
    except RedisError as error:
        fix = "Run doctor again when Redis takes writes."
        yield Diagnosis("Redis permissions", "warn", f"could not be checked: {error}", fix)
        return
    yield from found
    if all(each.verdict != "fail" for each in found):
        try:
            connection.run(_read_an_undeclared_key(settings.key_prefix))
        except Unavailable as error:
            yield Diagnosis("Redis scripts", "fail", error.message, "Change the server as it says.")


def _read_an_undeclared_key(key_prefix: str) -> Op[None]:
    """Use a key that the script does not declare. Our scripts all do, and some servers refuse."""
    yield Command(["EVAL", "return redis.call('EXISTS', ARGV[1])", 0, f"{key_prefix}:doctor"])


def info() -> Op[dict[str, Any]]:
    """What Redis says of itself."""
    return dict((yield Command(["INFO"])))


def judge(facts: dict[str, Any]) -> Iterator[Diagnosis]:
    """The diagnoses in a reply to INFO."""
    version = str(facts.get("redis_version", "0"))
    if tuple(int(part) for part in version.split(".")[:2]) >= _OLDEST:
        yield Diagnosis("Redis version", "ok", version)
    else:
        yield Diagnosis(
            "Redis version", "fail", f"{version} is too old", "Upgrade to 6.2 or later."
        )
    if facts.get("role") == "slave":
        fix = "Point redis_url at the primary, or at Sentinel."
        yield Diagnosis("Redis role", "fail", "it is a replica, which takes no writes", fix)

    if not facts.get("aof_enabled"):
        text = "AOF is off, so a restart of Redis loses jobs"
        yield Diagnosis("Persistence", "warn", text, _set("appendonly yes"))
    elif facts.get("aof_last_write_status", "ok") != "ok":
        yield Diagnosis(
            "Persistence", "fail", "Redis cannot write its AOF", "Free some of its disk."
        )
    else:
        yield Diagnosis("Persistence", "ok", "AOF is on")

    policy = facts.get("maxmemory_policy")
    limit = facts.get("maxmemory", 0)
    if policy == "noeviction":
        yield Diagnosis("Eviction", "ok", "Redis drops no keys")
    else:
        text = f"with the policy {policy}, a full Redis drops running jobs"
        fix = _set("maxmemory-policy noeviction")
        yield Diagnosis("Eviction", "fail" if limit else "warn", text, fix)
    if limit and facts["used_memory"] > _NEARLY_FULL * limit:
        text = f"{size(facts['used_memory'])} of {size(limit)} are in use"
        yield Diagnosis(
            "Redis memory", "warn", text, "Raise maxmemory, or shorten result_retention."
        )


def _set(line: str) -> str:
    return f"Run `redis-cli config set {line}`, and put `{line}` in redis.conf."
