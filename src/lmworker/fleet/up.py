"""`lmworker up`: a host's workers, and what runs beside them."""

import importlib.util
import logging
import os
import shutil
import socket
import time
from contextlib import ExitStack, closing
from typing import Any

from lmworker import health
from lmworker.children import LMWORKER
from lmworker.errors import ConfigError, Unavailable
from lmworker.fleet.doctor import redis_findings
from lmworker.fleet.places import places
from lmworker.fleet.supervisor import Member, Supervisor
from lmworker.journal.link import Link
from lmworker.journal.steps import ping
from lmworker.settings import UpSettings

log = logging.getLogger(__name__)

_PACKAGES = {"flower": "flower", "metrics": "prometheus_client", "gateway": "fastapi"}
_HAND_OVER_SECONDS = 15


def up(settings: UpSettings) -> int:
    """Run until a signal, and return the exit code. This process never imports torch."""
    shares, services = places(settings), [name for name in _PACKAGES if getattr(settings, name)]
    for name in services:
        if not importlib.util.find_spec(_PACKAGES[name]):
            raise ConfigError(f"{name}: needs its extra: pip install 'lmworker[{name}]'")
    supervisor, others = Supervisor(), []
    with ExitStack() as stack:  # Redis is the first in, and so the last out
        if "redis_url" not in settings.model_fields_set:
            settings = _with(settings, redis_url=f"redis://127.0.0.1:{settings.redis_port}/0")
            if redis := _local_redis(settings):
                others.append(stack.enter_context(redis))
                _await_redis(redis, settings, supervisor)
            log.info("Clients connect with LMWORKER_REDIS_URL=%s", settings.redis_url)
        elif unread := sorted(settings.changed("redis_port", "redis_dir")):
            raise ConfigError(f"{unread[0]}: is for a local Redis, and redis_url is set")
        if supervisor.signals:
            return os.EX_OK
        _check_redis(settings)
        others += [stack.enter_context(_member(name, name, settings)) for name in services]
        file, workers = settings.health_file and settings.health_file.expanduser(), []
        for stale in health.files(file) if file else ():
            stale.unlink()
        for place in shares:
            own = {"name": place.name(settings), **place.settings}
            own["health_file"] = file and health.of_one(file, place.label)
            worker = _member(own["name"], "worker", _with(settings, **own), **place.environment)
            worker.cpus, worker.patience = place.cpus, settings.grace + _HAND_OVER_SECONDS
            workers.append(stack.enter_context(worker))
        return supervisor.run(workers, others)


def _with(settings: UpSettings, **changes: Any) -> UpSettings:
    return settings.model_copy(update=changes)


def _member(name: str, command: str, settings: UpSettings, **more: str) -> Member:
    return Member(name, [*LMWORKER, command], settings.for_a_child() | more)


def _local_redis(settings: UpSettings) -> Member | None:
    """None if something listens on its port already."""
    port = settings.redis_port
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            log.warning("Port %d is in use, so the workers use the Redis that is there", port)
            return None
    if not (program := shutil.which("redis-server") or shutil.which("valkey-server")):
        raise ConfigError("redis_url: is not set, and there is no redis-server on PATH to start")
    folder = settings.redis_dir.expanduser().absolute() / f"redis-{port}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"redis_dir: cannot make {folder}: {error.strerror}") from None
    log.info("Redis keeps its data and its log in %s", folder)
    options = {"bind": "127.0.0.1", "port": port, "dir": folder, "logfile": folder / "redis.log"}
    options |= {"appendonly": "yes", "save": "", "maxmemory-policy": "noeviction"}
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return Member("Redis", [program, *words], os.environ)


def _await_redis(redis: Member, settings: UpSettings, supervisor: Supervisor) -> None:
    """It has no deadline, as a long log takes long to load."""
    redis.tend()
    with closing(Link(settings.redis_url, settings.key_prefix, patience=0)) as link:
        while not supervisor.signals:
            try:
                link.run(ping())
                break
            except Unavailable:
                if not redis.is_running:
                    raise Unavailable("the local Redis did not start; its log says why") from None
                time.sleep(0.05)


def _check_redis(settings: UpSettings) -> None:
    for finding in redis_findings(settings):
        if finding.topic == "Redis" and finding.verdict == "fail":
            raise Unavailable(finding.text)
        if finding.verdict != "ok":
            log.warning("%s: %s. %s", finding.topic, finding.text, finding.fix)
