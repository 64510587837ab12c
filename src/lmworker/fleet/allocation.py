"""Shares a host out among the workers of `lmworker up`."""

import logging
import os
import re
import socket
from pathlib import Path
from typing import Any, NamedTuple

from lmworker.errors import ConfigError
from lmworker.host import gpu_claims, gpus
from lmworker.settings import UpSettings

log = logging.getLogger(__name__)

_TOPOLOGY = Path("/sys/devices/system/cpu")


class Allocation(NamedTuple):
    """One worker's share."""

    label: str
    settings: dict[str, Any]
    environment: dict[str, str] = {}  # noqa: RUF012
    cpus: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()
    """Their UUIDs."""

    def name(self, settings: UpSettings) -> str:
        """The worker's name. It stays the same across restarts, so monitors keep one row for it."""
        base, _, host = (settings.name or settings.queue).partition("@")
        return f"{re.sub('[:/]', '-', base)}-{self.label}@{host or socket.gethostname()}"


def allocate(settings: UpSettings) -> list[Allocation]:
    """An allocation for each GPU or group of GPUs. With no GPU, `workers` divide the cores."""
    groups = gpu_claims.groups(settings)
    count = settings.workers
    if not groups:
        return _on_the_host(settings, count or 1)
    if count and count > len(groups):
        raise ConfigError(
            f"{count} is more than the {len(groups)} that the GPUs allow", field="workers"
        )
    if not count and settings.gpus_per_worker > 1 and len(gpus.visible()) % len(groups[0]):
        log.warning("Some GPUs are left over, as each worker takes %d", len(groups[0]))
    found = []
    for group in groups[:count]:
        visible, device = gpu_claims.pinned(group)
        label = "gpu" + "-".join(str(gpu.number) for gpu in group)
        own = {"device": device, "gpus_per_worker": 1}
        uuids = tuple(gpu.uuid for gpu in group)
        found.append(Allocation(label, own, {gpus.VISIBLE: visible}, gpus=uuids))
    return found


def _on_the_host(settings: UpSettings, count: int) -> list[Allocation]:
    kind = "attached" if settings.engine_url else "mps" if settings.device == "mps" else "cpu"
    if count == 1 or kind != "cpu":
        return [Allocation(f"{kind}{n}", {}) for n in range(count)]
    cores = _cores()
    if count > len(cores):
        log.warning("%d workers take turns on %d cores", count, len(cores))
        return [Allocation(f"cpu{n}", {"threads": settings.threads or 1}) for n in range(count)]
    found = []
    for n in range(count):
        own = cores[n * len(cores) // count : (n + 1) * len(cores) // count]
        cpus: tuple[int, ...] = ()
        if hasattr(os, "sched_setaffinity"):  # macOS cannot pin a process
            cpus = tuple(cpu for core in own for cpu in core)
        found.append(Allocation(f"cpu{n}", {"threads": settings.threads or len(own)}, cpus=cpus))
    return found


def _cores() -> list[list[int]]:
    """The logical CPUs of each physical core. Workers that shared a core would slow each other."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cores: dict[str, list[int]] = {}
    for cpu in sorted(allowed or range(os.cpu_count() or 1)):
        siblings = _TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list"
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(cores.values())
