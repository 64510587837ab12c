"""Workers leave their reports in Redis, so that one look there shows the whole fleet."""

from contextlib import suppress

from lmworker.journal.queue import Queue
from lmworker.journal.scripts import as_dict, script
from lmworker.protocol.reports import PRIVATE_QUEUES, FleetStatus, QueueReport, WorkerReport
from lmworker.transport.steps import Command, Op, milliseconds


def report(worker_id: str, own: WorkerReport, seconds: float) -> Op[None]:
    """Store a worker's report for `seconds`, and note when its queue's new messages were seen."""
    arguments = {
        "worker_id": worker_id,
        "queue": own.queue,
        "model": None if own.queue.startswith(PRIVATE_QUEUES) else own.model,
        "report": own.model_dump_json(),
        "keep": milliseconds(seconds),
    }
    yield script("report", arguments)
    yield from _measure(Queue(own.queue), is_exact=False)


def sign_off(worker_id: str, queue: str) -> Op[None]:
    """Remove a worker's report."""
    yield script("report", {"worker_id": worker_id, "queue": queue})


def fleet_status(own_queue: str) -> Op[FleetStatus]:
    """Every live worker, and every queue that has jobs or was used within the hour."""
    fleet, names = yield from _list_workers()
    queues = []
    for name in sorted({own_queue, *names}):
        queues.append((yield from _measure(Queue(name), is_exact=True)))
    return fleet.model_copy(update={"queues": queues})


def last_queue_of(prefix: str, model: str) -> Op[str | None]:
    """Where a model was last served, which a worker that is restarting does not say."""
    queue: str | None = yield Command(["HGET", f"{prefix}:fleet:models", model])
    return queue


def workers() -> Op[FleetStatus]:
    """The workers alone, in one round trip."""
    fleet, _ = yield from _list_workers()
    return fleet


def _list_workers() -> Op[tuple[FleetStatus, list[str]]]:
    texts, queues = yield script("list_workers", {})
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
    return FleetStatus(workers=live, queues=[], unreadable_reports=len(texts) - len(found)), queues


def _measure(queue: Queue, is_exact: bool) -> Op[QueueReport]:
    arguments = {
        "queue": queue.name,
        "lists": queue.lists,
        "text_lists": queue.text_queue.lists,
        "is_exact": is_exact,
    }
    depth, text_depth, waited, flat = yield script("measure", arguments)
    return QueueReport(
        name=queue.name,
        depth=depth,
        text_depth=text_depth,
        oldest_wait_seconds=int(waited) / 1000,
        outcomes=as_dict(flat),
    )
