"""Finds the tasks that a queue holds for its engine, so that they can be cancelled."""

import json
from typing import Any

from lmworker.journal.message import NEED_THE_ENGINE
from lmworker.journal.queue import Queue
from lmworker.journal.steps import Command, Op

_PAGE = 200

Headers = dict[str, Any]


def engine_tasks(queue: Queue, key_prefix: str) -> Op[dict[str, Headers]]:
    """The headers of every `generate` and `cache_prefill` that is waiting or taken, by id."""
    found: dict[str, Headers] = {}
    # A message moves from a list's start to its end, then to the taken set, and from the text lane
    # to the queue if it was sent to the wrong one. Reading in that order follows it.
    for lane in (queue.text_lane, queue):
        yield from lane.adopt()
        for name in lane.lists:
            start = 0
            while page := (yield Command(["LRANGE", name, start, start + _PAGE - 1])):
                found |= _among(page)
                start += _PAGE
        taken = yield Command(["HVALS", f"{key_prefix}:queue:{lane.name}:taken"])
        found |= _among(taken)
    return found


def _among(messages: list[str]) -> dict[str, Headers]:
    found = {}
    for message in messages:
        try:
            headers = json.loads(message)["headers"]
            if headers["task"] in NEED_THE_ENGINE and headers["id"]:
                found[str(headers["id"])] = headers
        except (ValueError, LookupError, TypeError, RecursionError):
            continue  # anyone can put anything on a queue
    return found
