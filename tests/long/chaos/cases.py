"""The jobs of a run, each with its right answer."""

from dataclasses import dataclass, field

from tests.long.chaos.deployment import STEP_SECONDS
from tests.support.checker import History
from tests.support.scripted import END, tokens_for

UNREAD_TIMEOUT = 3
"""Shorter than the longest outages, so that a job is cancelled if one counts against it."""
_SHORT, _LONG = [1, 3, 5, 8, 12], [60, 150, 300]
LIMITS = {"heavy": {"weight": 3}, "bounded": {"max_running": 24}}
_TENANTS = {"default": 4, "heavy": 3, "bounded": 1, "light": 1}
_KINDS = {"plain": 9, "stop": 3, "end": 3, "cancel": 3, "timeout": 1, "fail": 1}


@dataclass
class Case:
    id: str
    request: dict
    expected: list
    """The token ids of an undisturbed run."""
    history: History
    sender: str = "address"
    """A stock client, our client by Redis's address or by Sentinel, or the Responses API."""
    is_announced: bool = False
    priority: int = 0
    tenant: str = "default"
    cancel_after: float | None = None
    read: list = field(default_factory=list)
    streamed: list | None = None
    """The events of a response."""
    raised: Exception | None = None


def ordinary(rng, number, long_share):
    count = rng.choice(_LONG if rng.random() < long_share else _SHORT)
    seed = rng.randrange(10**6)
    request = {"prompt": "x", "seed": seed, "max_tokens": count}
    case = Case(f"job-{number}", request, tokens_for(seed, count), History({"length"}))
    match rng.choices(list(_KINDS), list(_KINDS.values()))[0]:
        case "stop":
            said = "é🙂 S" * (1 + count // 16) + "TOP"
            request.update(prompt=f"say:{said} more", stop="STOP", max_tokens=999)
            case.expected = list(said.encode())
            case.history.endings = {"stop"}
        case "end":
            said = "né " * (1 + count // 8)
            request.update(prompt=f"say:{said}", max_tokens=999)
            case.expected = [*said.encode(), END]
            case.history.endings = {"stop"}
        case "cancel":
            case.cancel_after = rng.uniform(0, 1.5 * count * STEP_SECONDS)
            case.history.was_cancelled = True
        case "timeout":
            request["timeout"] = 0.5
            case.history.timeout = 0.5
        case "fail":
            request.update(prompt="!fail", max_tokens=9)
            case.expected = tokens_for(seed, 2)
            case.history.endings = {"engine_error"}
    case.history.work_seconds = len(case.expected) * STEP_SECONDS
    case.sender = rng.choices(["stock", "address", "sentinel"], [3, 4, 3])[0]
    case.priority = rng.choice([0, 0, 0, 3, 9])
    case.tenant = request["tenant"] = rng.choices(list(_TENANTS), list(_TENANTS.values()))[0]
    if case.tenant == "bounded":
        case.priority = 0  # at its limit, its lower classes would rightly wait for ever
    if request["prompt"] == "x" and rng.random() < 0.25:
        case.sender = "responses"
    elif case.sender != "stock" and rng.random() < 0.3:
        case.history.unread_timeout = UNREAD_TIMEOUT
    case.is_announced = rng.random() < 0.2
    return case


def hog(job_id):
    """A job of the lowest class that runs until it is cancelled. Any other job may pause it."""
    tokens = 20_000
    request = {"prompt": "x", "seed": 1, "max_tokens": tokens, "tenant": "hog"}
    history = History(set(), was_cancelled=True)
    return Case(job_id, request, tokens_for(1, tokens), history, priority=9, tenant="hog")


def killer(rng, job_id):
    """It kills each worker that runs it."""
    request = {"prompt": "!kill", "seed": 0}
    sender = rng.choice(["stock", "address"])
    return Case(job_id, request, tokens_for(0, 2), History({"worker_lost"}), sender)


def large_and_wrong(rng, job_id):
    """Only a stock client can send it, since ours would refuse to."""
    request = rng.choice(
        [
            lambda: {"messages": [{"role": "user", "content": [1] * 500_000}]},
            lambda: {"prompt": "x", "logit_bias": {f"w{n}": 1 for n in range(100_000)}},
            lambda: {"prompt": [0.5] * 400_000},
        ]
    )()
    return Case(job_id, request, [], History({"invalid_request", "too_large"}), "stock")


def garbage(rng):
    """What may be on a queue, and is no task."""
    return [
        rng.randbytes(rng.randrange(1, 100_000)),
        b"",
        b"[" * 100_000,
        b'{"headers": 7, "properties": null}',
        b'{"headers": {"task": "lmworker.generate"}, "properties": {}, "body": "',
    ]
