"""Reads and changes the model names."""

from collections.abc import Callable
from typing import Any

from lmworker.errors import Conflict, InvalidRequest, NotFound
from lmworker.journal.scripts import script
from lmworker.protocol.names import LOTS, Route
from lmworker.transport.steps import Command, Op


def routes_of(prefix: str, names: list[str]) -> Op[dict[str, Route]]:
    """The routes of those of some names that are known."""
    texts = yield Command(["HMGET", _key(prefix), *names])
    pairs = zip(names, texts, strict=True)
    return {name: Route.model_validate_json(text) for name, text in pairs if text}


def point(prefix: str, name: str, queue: str) -> Op[Route | None]:
    """Send all of a name's jobs to a queue. Each change returns the route that it has replaced."""
    return _change(prefix, name, lambda old: _after(old, Route(queue=queue)))


def split(prefix: str, name: str, canary: str, share: float) -> Op[Route | None]:
    """Send a share of a name's jobs to a second queue."""

    def with_a_canary(old: Route | None) -> Route:
        old = _known(name, old)
        if canary == old.queue:
            raise InvalidRequest(f"{name} points at {canary} already", hint="name the other queue")
        return _after(old, Route(queue=old.queue, canary=canary, canary_lots=round(share * LOTS)))

    return _change(prefix, name, with_a_canary)


def roll_back(prefix: str, name: str) -> Op[Route | None]:
    """End a name's split. If it has none, point it at its previous queue."""

    def restored(old: Route | None) -> Route:
        old = _known(name, old)
        if old.after_a_rollback is None:
            raise Conflict(f"{name} has never pointed anywhere else")
        return _after(old, Route(queue=old.after_a_rollback))

    return _change(prefix, name, restored)


def remove(prefix: str, name: str) -> Op[Route | None]:
    """Forget a name. Its waiting jobs stay in their queues."""

    def nothing(old: Route | None) -> None:
        _known(name, old)

    return _change(prefix, name, nothing)


def follow(most_steps: int = 10**9) -> Op[int]:
    """Move the waiting jobs of the names that have changed, and count them."""
    count = 0
    for _ in range(most_steps):
        moved, has_more = yield script("follow_names", {})
        count += moved
        if not has_more:
            break
    return count


def _change(
    prefix: str, name: str, changed: Callable[[Route | None], Route | None]
) -> Op[Route | None]:
    while True:
        seen = yield Command(["HGET", _key(prefix), name])
        old = Route.model_validate_json(seen) if seen else None
        new = changed(old)
        arguments: dict[str, Any] = {"name": name, "seen": seen}
        arguments["route"] = new and new.model_dump_json(exclude_none=True)
        if (yield script("set_name", arguments)):
            return old


def _after(old: Route | None, new: Route) -> Route:
    """A canary's steps are no places to roll back to, and a repeated command changes nothing."""
    if old is None:
        return new
    previous = old.previous if new.queue == old.queue else Route(queue=old.queue)
    return new.model_copy(update={"previous": previous})


def _known(name: str, route: Route | None) -> Route:
    if route is None:
        raise NotFound(f"there is no name {name[:200]!a}", hint="lmworker models lists them")
    return route


def _key(prefix: str) -> str:
    return f"{prefix}:fleet:names"
