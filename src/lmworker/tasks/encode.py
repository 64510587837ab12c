"""The work of an `embed` or a `rerank` job, once it is claimed.

Such a job has one event, its last. A worker that goes leaves all of it to the next, and its tokens
are still counted once.
"""

from collections.abc import Mapping
from typing import Any

from lmworker.protocol.encodings import is_bulk
from lmworker.runtime.runtime import Runtime
from lmworker.tasks.attempt import Attempt

_POLL_SECONDS = 0.05


def encode(attempt: Attempt, runtime: Runtime, request: Mapping[str, Any]) -> None:
    """Return once the attempt has its result or has been stopped, or raise the job's error."""
    attempt.is_short = not is_bulk(request)
    encoding = runtime.encode(request)
    attempt.begin_encoding()
    try:
        while not encoding.wait(_POLL_SECONDS):
            if attempt.is_stopping:
                return
    finally:
        encoding.halt()
        attempt.count_encoded(runtime.model.name, encoding.tokens_read)
    attempt.end_with(encoding.result())
