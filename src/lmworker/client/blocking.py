"""The client for code that may block."""

from collections.abc import Iterator
from typing import Any, Self, Unpack

from lmworker.client import operations
from lmworker.client.operations import PREFILL_TIMEOUT, TEXT_TIMEOUT
from lmworker.events import Event
from lmworker.journal.jobs import Jobs
from lmworker.journal.link import Link
from lmworker.journal.reader import Reader
from lmworker.requests import CachePrefillFields, EnqueueFields, RenderFields, TokenizeFields
from lmworker.results import (
    CachePrefillResult,
    Capabilities,
    DetokenizeResult,
    GenerateResult,
    JobStatus,
    RenderResult,
    TokenizeResult,
)
from lmworker.settings import ClientSettings


class Job:
    """A handle on a job. It holds no state: any process can make another from the id."""

    def __init__(self, link: Link, jobs: Jobs, job_id: str) -> None:
        self._link, self._jobs = link, jobs
        self.id = job_id

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def events(self, after: int | Event = 0, timeout: float | None = None) -> Iterator[Event]:
        """Each event after a seq or an event, to the last. `timeout` bounds the wait for each."""
        reader = Reader(self._jobs, self.id, after)
        while not reader.finished:
            yield from self._link.run(reader.read(timeout), timeout)

    def stream(self, timeout: float | None = None) -> Iterator[str]:
        """The answer's text as it comes. A failed job raises its error."""
        for event in self.events(timeout=timeout):
            if text := operations.text_of(event):
                yield text

    def result(self, timeout: float | None = None) -> GenerateResult:
        """Wait for the end. A cancelled job gives what it had, and a failed one raises."""
        return self._link.run(operations.result(self._jobs, self.id, timeout), timeout)

    def status(self) -> JobStatus:
        """`queued`, `running`, `done`, `cancelled` or `failed`."""
        return self._link.run(operations.status(self._jobs, self.id))

    def cancel(self) -> bool:
        """Stop the job, or keep it from starting. False if it had ended already."""
        return self._link.run(self._jobs.cancel(self.id))

    def forget(self) -> None:
        """Erase the prompt, the events and the result. A job that has not ended stops."""
        self._link.run(self._jobs.forget(self.id))


class Client:
    """Sends work to one queue. Threads can share a client.

    Keyword arguments are client settings, such as `queue` and `key_prefix`. What is left out
    comes from the `LMWORKER_*` variables.
    """

    def __init__(self, url: str | None = None, queue: str | None = None, **settings: Any) -> None:
        chosen = ClientSettings.load({"redis_url": url, "queue": queue, **settings})
        self._link = Link(chosen.redis_url, chosen.key_prefix, chosen.redis_wait)
        self._jobs = Jobs(chosen)

    def generate(self, **fields: Unpack[EnqueueFields]) -> Job:
        """Enqueue a job, and return at once."""
        return Job(self._link, self._jobs, self._link.run(operations.generate(self._jobs, fields)))

    def job(self, job_id: str, wait: float = 0) -> Job:
        """An existing job. `wait` allows for one that a stock client or a chain will start."""
        found = self._link.run(operations.find(self._jobs, job_id, wait))
        return Job(self._link, self._jobs, found)

    def cancel_all(self) -> int:
        """Cancel the queue's waiting and running jobs, and return how many there were."""
        return self._link.run(self._jobs.cancel_all())

    def render(
        self, *, timeout: float | None = TEXT_TIMEOUT, **fields: Unpack[RenderFields]
    ) -> RenderResult:
        """The prompt that `generate` would run for these messages."""
        return self._call("render", fields, RenderResult, timeout)

    def tokenize(
        self, *, timeout: float | None = TEXT_TIMEOUT, **fields: Unpack[TokenizeFields]
    ) -> TokenizeResult:
        """The ids of a text or of messages."""
        return self._call("tokenize", fields, TokenizeResult, timeout)

    def detokenize(
        self,
        token_ids: list[int],
        *,
        skip_special_tokens: bool = False,
        timeout: float | None = TEXT_TIMEOUT,
    ) -> DetokenizeResult:
        """The text of some ids."""
        fields = {"token_ids": token_ids, "skip_special_tokens": skip_special_tokens}
        return self._call("detokenize", fields, DetokenizeResult, timeout)

    def capabilities(self, *, timeout: float | None = TEXT_TIMEOUT) -> Capabilities:
        """What the queue's workers serve."""
        return self._call("capabilities", {}, Capabilities, timeout)

    def cache_prefill(
        self, *, timeout: float | None = PREFILL_TIMEOUT, **fields: Unpack[CachePrefillFields]
    ) -> CachePrefillResult:
        """Compute a prefix once, and save it under a name for `generate(cache=name)`."""
        return self._call("cache_prefill", fields, CachePrefillResult, timeout)

    def close(self) -> None:
        """Close the connections. Jobs go on."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self, method: str, fields: Any, kind: type[operations.Result], timeout: float | None
    ) -> operations.Result:
        return self._link.run(operations.call(self._jobs, method, fields, kind, timeout), timeout)
