"""Every task, declared once.

A row here gives a task its place in the worker and its queue, a command in the CLI, and for a text
task a route in the gateway. A type checker cannot read a table, so `Client`, `AsyncClient` and
`Signatures` each have a one-line method for it too, and a test says if one is missing.
"""

from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from lmworker.protocol import requests, results

Result = TypeVar("Result", bound=results.Reply, covariant=True)


@dataclass(frozen=True)
class Task(Generic[Result]):
    """One kind of work that a worker takes."""

    name: str
    summary: str
    request: type[Any]
    """The TypedDict of its arguments."""
    result: type[Result]
    queue: Literal["jobs", "text"]
    """Tasks that need the engine wait with the jobs. The others have a queue of their own."""
    handler: str | None
    """`module:function`. It is text, so that a client imports none of the worker.

    A job has none. It has a journal, and `tasks/jobs.py` runs it.
    """

    @property
    def celery_name(self) -> str:
        """The name that a message carries."""
        return f"lmworker.{self.name}"


GENERATE = Task(
    name="generate",
    summary="Generate an answer.",
    request=requests.GenerateFields,
    result=results.GenerateResult,
    queue="jobs",
    handler=None,
)
EMBED = Task(
    name="embed",
    summary="Give a vector for each text.",
    request=requests.EmbedTaskFields,
    result=results.EmbedResult,
    queue="jobs",
    handler=None,
)
RERANK = Task(
    name="rerank",
    summary="Order some documents by how well they answer a query.",
    request=requests.RerankFields,
    result=results.RerankResult,
    queue="jobs",
    handler=None,
)
RENDER = Task(
    name="render",
    summary="Give the prompt that the model would read for a conversation.",
    request=requests.RenderFields,
    result=results.RenderResult,
    queue="text",
    handler="lmworker.tasks.text:render",
)
TOKENIZE = Task(
    name="tokenize",
    summary="Give the token ids of a text or a conversation.",
    request=requests.TokenizeFields,
    result=results.TokenizeResult,
    queue="text",
    handler="lmworker.tasks.text:tokenize",
)
DETOKENIZE = Task(
    name="detokenize",
    summary="Give the text of some token ids.",
    request=requests.DetokenizeFields,
    result=results.DetokenizeResult,
    queue="text",
    handler="lmworker.tasks.text:detokenize",
)
CAPABILITIES = Task(
    name="capabilities",
    summary="Say which model the queue's workers serve, and which fields they honour.",
    request=requests.NoFields,
    result=results.Capabilities,
    queue="text",
    handler="lmworker.tasks.text:capabilities",
)
CACHE_PREFILL = Task(
    name="cache_prefill",
    summary="Compute a prefix once, and save it as a prompt cache.",
    request=requests.CachePrefillFields,
    result=results.CachePrefillResult,
    queue="jobs",
    handler="lmworker.tasks.prefill:cache_prefill",
)

TASKS: list[Task[results.Reply]] = [row for row in [*globals().values()] if isinstance(row, Task)]
"""Every row above."""
JOBS = {task.celery_name: task for task in TASKS if not task.handler}
"""The tasks that have a journal, by their names in Celery."""
CALLS = [task for task in TASKS if task.handler]
"""The tasks that have no journal. Each handler takes a `tasks.call.Call` and the valid request."""
TEXT_TASKS = [task for task in TASKS if task.queue == "text"]
NEED_THE_ENGINE = tuple(task.celery_name for task in TASKS if task.queue == "jobs")
"""Their names in Celery."""
