"""Workers leave their reports in Redis, so that one look there shows the whole fleet."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lmworker.errors import Error
from lmworker.journal import names
from lmworker.journal.queue import Queue
from lmworker.journal.scripts import as_dict, script
from lmworker.protocol.demand import Demand, Pace
from lmworker.protocol.names import Route, Target, checked_model, split_model
from lmworker.protocol.reports import (
    PRIVATE_QUEUES,
    FleetStatus,
    QueueReport,
    SleepingModel,
    WorkerReport,
)
from lmworker.settings import ClientSettings
from lmworker.transport.steps import Command, Op, milliseconds

_LONGEST_MODEL = 1000
_FOLLOWING_STEPS = 20


def report(worker_id: str, own: WorkerReport, seconds: float, pace: Pace | None = None) -> Op[None]:
    """Store a worker's report for `seconds`, and note when its queue's new messages were seen."""
    is_private = own.queue.startswith(PRIVATE_QUEUES)
    arguments = {
        "worker_id": worker_id,
        "queue": own.queue,
        "model": None if is_private else own.model,
        "name": None if is_private else own.model_name,
        "pace": pace.model_dump_json() if pace and not is_private else None,
        "report": own.model_dump_json(),
        "keep": milliseconds(seconds),
    }
    if (yield script("report", arguments)):
        yield from names.follow(_FOLLOWING_STEPS)
    yield from _measure(Queue(own.queue), is_exact=False)


def report_sleeping(
    supervisor_id: str,
    models: Sequence[SleepingModel],
    queues_by_name: Mapping[str, str],
    seconds: float,
) -> Op[None]:
    """Store for `seconds` which of a host's models have no worker, and announce its names."""
    arguments = {
        "supervisor_id": supervisor_id,
        "models": json.dumps([each.model_dump() for each in models]),
        "names": list(queues_by_name.items()),
        "keep": round(seconds * 1000),
    }
    yield script("report_sleeping", arguments)


def sign_off(worker_id: str, queue: str) -> Op[None]:
    """Remove a worker's report."""
    yield script("report", {"worker_id": worker_id, "queue": queue})


def fleet_status(own_queue: str) -> Op[FleetStatus]:
    """Every live worker, and every queue that has jobs or a name, or was used within the hour."""
    fleet, used = yield from _list_workers()
    named = [target.queue for target in fleet.targets(own_queue).values()]
    return (yield from with_queues(fleet, [own_queue, *used, *named]))


def with_queues(fleet: FleetStatus, queues: Sequence[str]) -> Op[FleetStatus]:
    """A fleet, with some queues measured."""
    batch_rows = yield from _batch_rows(fleet)
    reports = []
    for name in sorted(set(queues)):
        reports.append((yield from _measure(Queue(name), True, batch_rows[name])))
    return fleet.model_copy(update={"queues": reports})


def find(settings: ClientSettings, model: Any) -> Op[Target]:
    """What a request's `model` stands for. None stands for the queue of the settings."""
    if model is None:
        return Target(settings.queue)
    if checked_model(model).isprintable() and len(model) <= _LONGEST_MODEL:
        routes = yield from names.routes_of(settings.key_prefix, [model, model.rpartition(":")[0]])
        if parts := split_model(model, routes):
            return Target(routes[parts[0]].queue, *parts)
    return (yield from workers()).find(model, settings.queue)


def last_queue_of(prefix: str, model: str) -> Op[str | None]:
    """Where a model was last served, which a worker that is restarting does not say."""
    queue: str | None = yield Command(["HGET", f"{prefix}:fleet:models", model])
    return queue


def workers() -> Op[FleetStatus]:
    """The workers alone, in one round trip."""
    fleet, _ = yield from _list_workers()
    return fleet


def _list_workers() -> Op[tuple[FleetStatus, list[str]]]:
    texts, queues, routes, sleeping = yield script("list_workers", {})
    found = []
    for text in texts:
        written_ms, _, body = text.partition(" ")
        with suppress(ValueError):  # one worker of another release must not hide the others
            found.append((int(written_ms) / 1000, WorkerReport.model_validate_json(body)))
    starts: dict[str, float] = {}
    for at, each in found:
        starts[each.name] = max(starts.get(each.name, 0), at - each.uptime_seconds)
    # A killed worker's last report outlasts it, and its successor may have the same name.
    live = [each for at, each in found if at >= starts[each.name]]
    live.sort(key=lambda each: (each.queue, each.name))
    fleet = FleetStatus(
        workers=live,
        queues=[],
        names={name: Route.model_validate_json(text) for name, text in as_dict(routes).items()},
        sleeping=[model for text in sorted(sleeping) for model in json.loads(text)],
        unreadable_reports=len(texts) - len(found),
    )
    return fleet, queues


def _batch_rows(fleet: FleetStatus) -> Op[Counter[str]]:
    """About how many rows of unfinished batches are to come in each queue, as no jobs yet."""
    rows = Counter[str]()
    for home_queue, rows_by_model, total, unsent in (yield script("batch_demand", {})):
        own = Counter[str]()
        for model, count in json.loads(rows_by_model).items():
            with suppress(Error):
                target = fleet.find(model, home_queue)
                route = fleet.names[target.name] if target.name else Route(queue=target.queue)
                for queue, share in route.shares.items():
                    own[queue] += math.ceil(unsent * share * count / max(1, total))
        # Some worker must take the batch's steps, if only to fail its rows. Any will do.
        others = [each.queue for each in fleet.sleeping]
        served = filter(fleet.is_served, [*own, home_queue, *others])
        stepping = next(served, next(iter(own), home_queue))
        own[stepping] = max(1, own[stepping])
        rows += own
    return rows


def _measure(queue: Queue, is_exact: bool, batch_rows: int = 0) -> Op[QueueReport]:
    arguments = {
        "queue": queue.name,
        "lists": queue.lists,
        "text_lists": queue.text_queue.lists,
        "is_exact": is_exact,
    }
    reply = yield script("measure", arguments)
    depth, text_depth, waited, flat, running, at_low_priority, others, duration, pace = reply[:-1]
    demand = Demand(
        running=running,
        waiting=depth + batch_rows,
        waiting_at_low_priority=at_low_priority + batch_rows,
        has_other_work=bool(text_depth or others),
        job_seconds=int(duration) / 1000 if duration else None,
    )
    return QueueReport(
        name=queue.name,
        depth=depth,
        text_depth=text_depth,
        oldest_wait_seconds=int(waited) / 1000,
        outcomes=as_dict(flat),
        running=running,
        idle_seconds=0 if running else int(reply[-1]) / 1000,
        workers_needed=demand.workers_needed(Pace.model_validate_json(pace)),
    )
