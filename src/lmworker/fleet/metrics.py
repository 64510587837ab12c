"""The whole fleet's metrics for Prometheus, read from Redis at each scrape."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from lmworker.errors import Unavailable
from lmworker.fleet.doctor import info
from lmworker.journal import census
from lmworker.journal.link import Link
from lmworker.journal.steps import ping
from lmworker.listening import cannot_listen, url_of
from lmworker.reports import Census, State, WorkerReport
from lmworker.results import FinishReason
from lmworker.settings import MetricsSettings

log = logging.getLogger(__name__)

_WORKER = ["queue", "worker", "model_name"]
_GAUGES = {
    "num_requests_running": ("running", "Jobs that the worker holds."),
    "capacity": ("capacity", "The most jobs that it takes at once."),
    "kv_cache_usage_perc": ("kv_usage", "The share of its KV memory in use, from 0 to 1."),
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the jobs that started.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens that were looked for in a cache.",
    "prefix_cache_hits": "Prompt tokens that were found there.",
    "takeovers": "Jobs that it took over from another worker.",
}
_HISTOGRAMS = {
    "request_queue_time_seconds": "From enqueueing to the first start.",
    "time_to_first_token_seconds": "From enqueueing to the first token.",
    "inter_token_latency_seconds": "The gap between chunks, shared among their tokens.",
    "e2e_request_latency_seconds": "From enqueueing to the end of a finished answer.",
}
# A series that starts at its first failure would hide that one from increase().
_CODES = (
    *("invalid_request", "context_length", "unsupported", "too_large", "expired"),
    *("worker_lost", "model_changed", "engine_error", "unavailable"),
)


class FleetCollector:
    """It has no state, so any one exporter serves every host."""

    def __init__(self, link: Link, queue: str) -> None:
        self._link, self._queue = link, queue

    def collect(self) -> Iterator[Metric]:
        """Without Redis, only that is reported."""
        fleet = None
        with suppress(Unavailable):
            fleet = self._link.run(census.take(self._queue))
        yield _gauge("redis_up", "Whether Redis answers.", value=fleet is not None)
        if fleet:
            yield from _of_queues(fleet)
            yield from _of_workers(list({each.name: each for each in fleet.workers}.values()))
            with suppress(Unavailable):
                yield from self._of_redis()

    def _of_redis(self) -> Iterator[Metric]:
        facts = self._link.run(info())
        yield _gauge("redis_memory_used_bytes", "Redis's memory.", value=facts["used_memory"])
        yield _gauge("redis_memory_max_bytes", "Its limit, or 0.", value=facts.get("maxmemory", 0))
        seconds = facts.get("used_cpu_sys", 0) + facts.get("used_cpu_user", 0)
        yield CounterMetricFamily("lmworker:redis_cpu_seconds", "Its processor time.", seconds)


def serve(settings: MetricsSettings) -> None:
    """Start to serve, on a thread."""
    link, registry = Link(settings.redis_url, settings.key_prefix, 0), CollectorRegistry()
    link.run(ping())
    registry.register(FleetCollector(link, settings.queue))
    host, port = settings.metrics_host, settings.metrics_port
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise cannot_listen("metrics", host, port, error) from None
    log.info("Metrics are at %s/metrics", url_of(host, port))


def _of_queues(fleet: Census) -> Iterator[Metric]:
    depth = _gauge("num_requests_waiting", "Jobs in the queue.", ["queue"])
    wait = _gauge("oldest_wait_seconds", "How long the oldest of them has waited.", ["queue"])
    workers = _gauge("workers", "Workers, by state.", ["queue", "state"])
    models = _gauge("models", "Different models among them.", ["queue"])
    done = _counter("request_success", "Jobs with an answer.", ["queue", "finished_reason"])
    failed = _counter("request_failure", "Jobs that ended in an error.", ["queue", "code"])
    reasons = get_args(FinishReason)
    for queue in fleet.queues:
        depth.add_metric([queue.name], queue.depth)
        wait.add_metric([queue.name], queue.oldest_wait_seconds)
        models.add_metric([queue.name], len(fleet.models_on(queue.name)))
        states = [worker.state for worker in fleet.on(queue.name)]
        for state in get_args(State):
            workers.add_metric([queue.name, state], states.count(state))
        for reason, count in (dict.fromkeys((*reasons, *_CODES), 0) | queue.outcomes).items():
            (done if reason in reasons else failed).add_metric([queue.name, reason], count)
    yield from (depth, wait, workers, models, done, failed)


def _of_workers(workers: Sequence[WorkerReport]) -> Iterator[Metric]:
    rows = [([each.queue, each.name, each.model], each) for each in workers if each.counters]
    for name, (field, meaning) in _GAUGES.items():
        gauge = _gauge(name, meaning, _WORKER)
        for labels, worker in rows:
            if (value := getattr(worker, field)) is not None:
                gauge.add_metric(labels, value)
        yield gauge
    for name, meaning in _COUNTERS.items():
        counter = _counter(name, meaning, _WORKER)
        for labels, worker in rows:
            counter.add_metric(labels, worker.counters[name])
        yield counter
    for name, meaning in _HISTOGRAMS.items():
        family = HistogramMetricFamily(f"lmworker:{name}", meaning, labels=_WORKER)
        for labels, worker in rows:
            own = worker.histograms[name]
            bounds, counts = [*map(str, own.bounds), "+Inf"], itertools.accumulate(own.counts)
            family.add_metric(labels, list(zip(bounds, counts, strict=True)), own.total)
        yield family


def _gauge(
    name: str, meaning: str, labels: Sequence[str] | None = None, value: float | None = None
) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"lmworker:{name}", meaning, value, labels)


def _counter(name: str, meaning: str, labels: Sequence[str]) -> CounterMetricFamily:
    return CounterMetricFamily(f"lmworker:{name}", meaning, labels=labels)
