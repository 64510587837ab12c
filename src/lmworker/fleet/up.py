"""`lmworker up`: a host's workers, and what runs beside them."""

import importlib.util
import logging
import os
from contextlib import ExitStack
from typing import Any

from lmworker.errors import ConfigError, Unavailable
from lmworker.fleet import local_redis
from lmworker.fleet.allocation import Allocation, allocate
from lmworker.fleet.doctor import redis_diagnoses
from lmworker.fleet.on_demand import OnDemand, possible_allocations
from lmworker.fleet.supervisor import Member, Supervisor
from lmworker.host import health
from lmworker.host.processes import LMWORKER
from lmworker.runtime.preflight import gpu_count
from lmworker.settings import ENV_PREFIX, UpSettings

log = logging.getLogger(__name__)

_PACKAGES = {"flower": "flower", "metrics": "prometheus_client", "gateway": "fastapi"}
_HAND_OVER_SECONDS = 15


def up(settings: UpSettings) -> int:
    """Run until a signal, and return the exit code. This process never imports torch."""
    is_on_demand = bool(settings.models or settings.idle_timeout)
    models = [_with_its_gpus(model) for model in settings.each_model()]
    places = [(possible_allocations if is_on_demand else allocate)(model) for model in models]
    services = [name for name in _PACKAGES if getattr(settings, name)]
    for name in services:
        if not importlib.util.find_spec(_PACKAGES[name]):
            raise ConfigError(f"needs its extra: pip install 'lmworker[{name}]'", field=name)
    supervisor = Supervisor()
    others: list[Member] = []
    with ExitStack() as stack:  # Redis is the first in, and so the last out
        # Each worker holds this pipe open, so that Redis sees them out even if this is killed.
        lifeline, held = os.pipe()
        for end in (lifeline, held):
            stack.callback(os.close, end)
        if "redis_url" not in settings.model_fields_set:
            settings = _with(settings, redis_url=settings.local_redis_url)
            if redis := local_redis.member(settings, lifeline):
                others.append(stack.enter_context(redis))
                local_redis.wait_for(redis, settings, supervisor)
            log.info("Clients connect with LMWORKER_REDIS_URL=%s", settings.redis_url)
        elif unread := sorted(settings.changed("redis_port", "redis_dir")):
            raise ConfigError("is for a local Redis, and redis_url is set", field=unread[0])
        if supervisor.signals:
            return os.EX_OK
        _check_redis(settings)
        others += [stack.enter_context(_member(name, name, settings)) for name in services]
        file = settings.health_file and settings.health_file.expanduser()
        for stale in health.files(file) if file else ():
            stale.unlink()

        def new_worker(model: UpSettings, allocation: Allocation) -> Member:
            own = {"name": allocation.name(model), "redis_url": settings.redis_url}
            own |= allocation.settings
            model = _with(model, **own, health_file=file and health.of_one(file, allocation.label))
            worker = _member(own["name"], "worker", model, **allocation.environment)
            if is_on_demand:
                # A host whose models come and go is healthy as a whole.
                unset = {"health_file", *settings.model_fields_set - model.model_fields_set}
                blanks = {ENV_PREFIX + name.upper(): "" for name in unset}
                worker.environment = {**worker.environment, **blanks}
            worker.cpus = allocation.cpus
            worker.patience = model.grace + _HAND_OVER_SECONDS
            worker.options = {"pass_fds": [held]}
            return stack.enter_context(worker)

        if not is_on_demand:
            return supervisor.run([new_worker(models[0], each) for each in places[0]], others)
        demand = OnDemand(settings, list(zip(models, places, strict=True)), new_worker, file)
        stack.callback(demand.close)
        return supervisor.run(demand.members, others, demand.tend)


def _with_its_gpus(settings: UpSettings) -> UpSettings:
    count = gpu_count.gpus_per_worker(settings, in_a_child=True)
    return _with(settings, gpus_per_worker=count) if count > 1 else settings


def _with(settings: UpSettings, **changes: Any) -> UpSettings:
    return settings.model_copy(update=changes)


def _member(name: str, command: str, settings: UpSettings, **more: str) -> Member:
    return Member(name, [*LMWORKER, command], settings.for_a_child() | more)


def _check_redis(settings: UpSettings) -> None:
    for diagnosis in redis_diagnoses(settings):
        if diagnosis.topic == "Redis" and diagnosis.verdict == "fail":
            raise Unavailable(diagnosis.text)
        if diagnosis.verdict != "ok":
            log.warning("%s: %s. %s", diagnosis.topic, diagnosis.text, diagnosis.fix)
