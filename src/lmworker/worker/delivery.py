"""A message that a worker has taken: read with suspicion, then shown to Celery in part."""

import json
import re
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from kombu.message import Message

from lmworker.errors import Error, InvalidRequest
from lmworker.journal.layout import Layout
from lmworker.journal.message import LAYOUT
from lmworker.protocol import webhooks
from lmworker.protocol.requests import JOB_ID
from lmworker.protocol.task_table import GENERATE, JOBS, TASKS
from lmworker.settings import Settings
from lmworker.worker.envelope import Envelope

# JSON's escapes can triple a text, Base64 adds a third, and a chain's other tasks come along.
_BODY_PER_REQUEST_BYTE = 5
_BODY_SLACK = 2**20
_KEPT_FROM_CELERY = ("compression", "eta", "timelimit")
_OURS = {task.celery_name for task in TASKS}


def is_job_id(value: Any) -> bool:
    """Whether a task's id can be a job's, and so a part of its keys."""
    return isinstance(value, str) and re.fullmatch(JOB_ID, value) is not None


def webhook_url_in(kwargs: Any, settings: Settings) -> str | None:
    """The URL in a stock client's request, if it may be called. The rest may be wrong."""
    url = kwargs.get(webhooks.FIELD) if isinstance(kwargs, dict) else None
    may_call = webhooks.is_url(url) and webhooks.is_allowed(str(url), settings.webhook_hosts)
    return url if may_call else None


def most_message_bytes(settings: Settings) -> int:
    """The longest message that can hold a request within `max_request_bytes`."""
    return settings.max_request_bytes * _BODY_PER_REQUEST_BYTE + _BODY_SLACK


class Delivery:
    """One delivery of one task. It is also the channel to which Celery acknowledges."""

    no_ack_consumers = None

    def __init__(self, text: str, tag: str, now: int, settings: Settings) -> None:
        """Read a message, or raise `InvalidRequest` if it does not even name a task."""
        self.tag = tag
        self.now = now
        self.retry_in: float | None = None
        """When the message should come again. None deletes it once its task returns."""
        self.is_urgent = False
        """Whether it has passed other jobs, so that its prompt should not wait for theirs."""
        try:
            envelope = Envelope(text, settings)
            self.headers: dict[str, Any] = envelope.headers
            self.properties: dict[str, Any] = envelope.properties
            is_protocol_1 = "task" not in self.headers
            if is_protocol_1:
                # Its name is in a body that may be pickled. As a job, its failure reaches both
                # Celery's result and any reader of its events.
                self.headers = {
                    "task": GENERATE.celery_name,
                    "id": self.properties["correlation_id"],
                }
            self.task, self.task_id = str(self.headers["task"]), str(self.headers["id"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise InvalidRequest("it is not a task in Celery's message protocol 2") from None
        self.is_job = self.task in JOBS and is_job_id(self.headers["id"])
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self._embed: dict[str, Any] = {}
        self.eta = self.expires = None
        self.refusal: Error | None = None
        if is_protocol_1:
            self.refusal = InvalidRequest(
                "only Celery's protocol 2 is accepted", field="task_protocol"
            )
            return
        self.args, self.kwargs, self._embed, self.refusal = envelope.read_body()
        if self.refusal:
            return
        try:
            self.eta, self.expires = self._time("eta"), self._time("expires")
        except Error as error:
            self.refusal = error

    @property
    def time_limit(self) -> float | None:
        """The shorter of Celery's `time_limit` and `soft_time_limit`."""
        limits = self.headers.get("timelimit")
        given = limits if isinstance(limits, list) else []
        return min((s for s in given if isinstance(s, int | float) and 0 < s < 1e9), default=None)

    @property
    def layout(self) -> Layout | None:
        """How the sender's app names its lists, if the message says so."""
        try:
            return Layout.from_options(self.headers[LAYOUT])
        except (KeyError, AttributeError, TypeError, ValueError, OverflowError):
            return None

    def for_celery(self, shown: str) -> Message:
        """The message with `shown` for its arguments, which Celery puts in its logs and events."""
        body: list[Any] = [[], {}, self._embed if self.task in _OURS else {}]
        if self.task.startswith("celery."):
            body = [self.args, self.kwargs, self._embed]
        # Celery would check `expires` again at each redelivery of a job that has started.
        hidden = (*_KEPT_FROM_CELERY, *(["expires"] if self.is_job or self.refusal else []))
        headers = {name: value for name, value in self.headers.items() if name not in hidden}
        return Message(
            json.dumps(body),
            delivery_tag=self.tag,
            content_type="application/json",
            content_encoding="utf-8",
            delivery_info=self.properties.get("delivery_info"),
            properties=self.properties,
            headers={**headers, "argsrepr": "()", "kwargsrepr": shown},
            channel=self,
        )

    def basic_ack(self, tag: str, multiple: bool = False) -> None:
        """Nothing to do: the consumer lets go of the message once Celery has returned."""

    def basic_reject(self, tag: str, requeue: bool = False) -> None:
        """Have the message come again, if Celery asks for that."""
        if requeue:
            self.retry_in = 0

    def _time(self, header: str) -> int | None:
        if (text := self.headers.get(header)) is None:
            return None
        try:
            time = datetime.fromisoformat(text)
            return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1000)
        except (ValueError, TypeError, OverflowError):
            raise InvalidRequest("not a date and time", field=header) from None


current_delivery: ContextVar[Delivery] = ContextVar("current_delivery")
"""The delivery that this thread is serving."""
