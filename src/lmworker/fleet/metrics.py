"""The whole fleet's metrics for Prometheus, read from Redis at each scrape."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from lmworker.errors import Unavailable
from lmworker.fleet.doctor import info
from lmworker.host.ports import cannot_listen, url_of
from lmworker.journal import tenants, worker_registry
from lmworker.protocol.reports import FleetStatus, Histogram, State, WorkerReport
from lmworker.protocol.results import FinishReason
from lmworker.settings import ClientSettings, MetricsSettings
from lmworker.tasks.metrics import WorkerMetrics
from lmworker.transport.connection import Connection
from lmworker.transport.steps import ping

log = logging.getLogger(__name__)

_WORKER = ["queue", "worker", "model_name"]
_GAUGES = {
    "num_requests_running": ("running", "Jobs that the worker holds."),
    "capacity": ("capacity", "The most jobs that it takes at once."),
    "kv_cache_usage_perc": ("kv_usage", "The share of its KV memory in use, from 0 to 1."),
}
# A series that starts at its first failure would hide that one from increase().
_CODES = (
    *("invalid_request", "context_length", "unsupported", "too_large", "expired"),
    *("worker_lost", "model_changed", "engine_error", "unavailable", "quota_exceeded"),
)
_TENANTS_COUNTERS = {
    "jobs": "Jobs that have started, or ended unstarted.",
    "prompt_tokens": "Their prompt tokens.",
    "cached_tokens": "Those of them that came from a cache.",
    "generation_tokens": "Their generated tokens.",
}


class FleetCollector:
    """Reads the whole fleet's metrics from Redis at each scrape, and keeps no state."""

    def __init__(self, connection: Connection, settings: ClientSettings) -> None:
        self._connection = connection
        self._settings = settings

    def collect(self) -> Iterator[Metric]:
        """Yield every metric, or only `redis_up` if Redis is away."""
        fleet = None
        with suppress(Unavailable):
            fleet = self._connection.run(worker_registry.fleet_status(self._settings.queue))
        yield _gauge("redis_up", "Whether Redis answers.", value=fleet is not None)
        if fleet:
            yield from _of_queues(fleet)
            yield from _of_workers(list({each.name: each for each in fleet.workers}.values()))
            with suppress(Unavailable):
                yield from self._of_tenants(fleet)
                yield from self._of_redis()

    def _of_tenants(self, fleet: FleetStatus) -> Iterator[Metric]:
        totals = self._connection.run(tenants.totals_by_label(self._settings))
        for name, meaning in _TENANTS_COUNTERS.items():
            counter = _counter(f"tenant_{name}", meaning, ["tenant"])
            for label, amounts in totals.items():
                counter.add_metric([label], amounts[name])
            yield counter
        waiting = _gauge("tenant_requests_waiting", "Jobs in the queue.", ["queue", "tenant"])
        running = _gauge("tenant_requests_running", "Jobs in workers.", ["queue", "tenant"])
        names = [label for label in totals if label != tenants.OTHER_TENANTS]
        for queue in fleet.queues:
            found = self._connection.run(tenants.describe(self._settings, queue.name, names))
            for tenant in found:
                waiting.add_metric([queue.name, tenant.name], tenant.waiting)
                running.add_metric([queue.name, tenant.name], tenant.running)
        yield from (waiting, running)

    def _of_redis(self) -> Iterator[Metric]:
        facts = self._connection.run(info())
        yield _gauge("redis_memory_used_bytes", "Redis's memory.", value=facts["used_memory"])
        yield _gauge("redis_memory_max_bytes", "Its limit, or 0.", value=facts.get("maxmemory", 0))
        seconds = facts.get("used_cpu_sys", 0) + facts.get("used_cpu_user", 0)
        yield CounterMetricFamily("lmworker:redis_cpu_seconds", "Its processor time.", seconds)


def serve(settings: MetricsSettings) -> None:
    """Start to serve, on a thread."""
    connection = Connection(settings.redis_url, settings.key_prefix, 0)
    registry = CollectorRegistry()
    connection.run(ping())
    registry.register(FleetCollector(connection, settings))
    host = settings.metrics_host
    port = settings.metrics_port
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise cannot_listen("metrics", host, port, error) from None
    log.info("Metrics are at %s/metrics", url_of(host, port))


def _of_queues(fleet: FleetStatus) -> Iterator[Metric]:
    depth = _gauge("num_requests_waiting", "Jobs in the queue.", ["queue"])
    wait = _gauge("oldest_wait_seconds", "How long the oldest of them has waited.", ["queue"])
    workers = _gauge("workers", "Workers, by state.", ["queue", "state"])
    needed = _gauge("workers_needed", "Workers that its work needs, for autoscalers.", ["queue"])
    idle = _gauge("idle_seconds", "Since its workers last took a task.", ["queue"])
    models = _gauge("models", "Different models among them.", ["queue"])
    done = _counter("request_success", "Jobs with an answer.", ["queue", "finished_reason"])
    failed = _counter("request_failure", "Jobs that ended in an error.", ["queue", "code"])
    reasons = get_args(FinishReason)
    for queue in fleet.queues:
        depth.add_metric([queue.name], queue.depth)
        wait.add_metric([queue.name], queue.oldest_wait_seconds)
        needed.add_metric([queue.name], queue.workers_needed)
        idle.add_metric([queue.name], queue.idle_seconds)
        models.add_metric([queue.name], len(fleet.models_on(queue.name)))
        # A later release may have states, reasons and codes that this one does not know.
        states = dict.fromkeys(get_args(State), 0)
        states.update(Counter(worker.state for worker in fleet.on(queue.name)))
        for state, count in states.items():
            workers.add_metric([queue.name, state], count)
        outcomes = dict.fromkeys((*reasons, *_CODES), 0) | queue.outcomes
        for outcome, count in outcomes.items():
            family = done if outcome in reasons else failed
            family.add_metric([queue.name, outcome], count)
    yield from (depth, wait, workers, needed, idle, models, done, failed)


def _of_workers(workers: Sequence[WorkerReport]) -> Iterator[Metric]:
    """A worker of another release may lack a metric, and then has no sample of it."""
    loaded = [worker for worker in workers if worker.fingerprint is not None]
    declared = WorkerMetrics()
    for name, (field, meaning) in _GAUGES.items():
        gauges = _gauge(name, meaning, _WORKER)
        for worker in loaded:
            if (value := getattr(worker, field)) is not None:
                gauges.add_metric(_labels(worker), value)
        yield gauges
    for counter in declared.counters:
        counters = _counter(counter.name, counter.description, _WORKER)
        for worker in loaded:
            if counter.name in worker.counters:
                counters.add_metric(_labels(worker), worker.counters[counter.name])
        yield counters
    for histogram in declared.histograms:
        name = f"lmworker:{histogram.name}"
        histograms = HistogramMetricFamily(name, histogram.description, labels=_WORKER)
        for worker in loaded:
            if reported := worker.histograms.get(histogram.name):
                histograms.add_metric(_labels(worker), _buckets(reported), reported.total)
        yield histograms


def _labels(worker: WorkerReport) -> list[str]:
    return [worker.queue, worker.name, worker.model]


def _buckets(histogram: Histogram) -> list[tuple[str, int]]:
    """Prometheus's buckets are cumulative. The bounds are the worker's own."""
    bounds = [*map(str, histogram.bounds), "+Inf"]
    return list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))


def _gauge(
    name: str, meaning: str, labels: Sequence[str] | None = None, value: float | None = None
) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"lmworker:{name}", meaning, value, labels)


def _counter(name: str, meaning: str, labels: Sequence[str]) -> CounterMetricFamily:
    return CounterMetricFamily(f"lmworker:{name}", meaning, labels=labels)
