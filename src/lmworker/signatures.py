"""lmworker's tasks as signatures of your own Celery app, for chains, groups and chords."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar, Unpack

from celery import Celery, Signature, chord

from lmworker import requests
from lmworker.errors import ConfigError, InvalidRequest
from lmworker.images import with_files_read
from lmworker.journal.queue import Queue
from lmworker.settings import ClientSettings
from lmworker.validation import validate, validate_partial

__all__ = ["Signatures"]

_Work = TypeVar("_Work", bound=Signature)
_AS_CELERY_HAS_IT = {"job_id": "task_id", "priority": "priority", "expires": "expires"}


class Signatures:
    """It changes nothing of the app, whose broker and result backend are the workers' Redis."""

    def __init__(self, app: Celery, queue: str | None = None, **settings: Any) -> None:
        self._app, self._settings = app, ClientSettings.load({"queue": queue, **settings})
        for name in ("broker_transport_options", "result_backend_transport_options"):
            if (app.conf.get(name) or {}).get("global_keyprefix"):
                raise ConfigError(f"{name}: workers cannot see keys with a global_keyprefix")

    def generate(self, **fields: Unpack[requests.EnqueueFields]) -> Signature:
        """With no `prompt` or `messages`, it takes its parent's result for them."""
        given = with_files_read(fields, self._settings.max_request_bytes)
        request = validate_partial(given, self._settings)
        if "unread_timeout" in request:
            raise InvalidRequest("unread_timeout: only lmworker's own clients can ask for it")
        options = {
            new: request.pop(old) for old, new in _AS_CELERY_HAS_IT.items() if old in request
        }
        return self._signature("generate", request, options)

    def render(self, **fields: Unpack[requests.RenderFields]) -> Signature:
        """Its result is a prompt for `generate`."""
        return self._call("render", fields)

    def tokenize(self, **fields: Unpack[requests.TokenizeFields]) -> Signature:
        """So is this one's."""
        return self._call("tokenize", fields)

    def detokenize(self, **fields: Unpack[requests.DetokenizeFields]) -> Signature:
        """Ids as text."""
        return self._call("detokenize", fields)

    def cache_prefill(self, **fields: Unpack[requests.CachePrefillFields]) -> Signature:
        """Follow it with an immutable `generate`."""
        return self._call("cache_prefill", fields)

    def route(self, work: _Work) -> _Work:
        """Write your app's queues into your own tasks of a workflow, and return it.

        An lmworker worker sends the next task, and it does not know your `task_routes`.
        """
        body = [work.body] if isinstance(work, chord) and work.body else []
        if work.subtask_type or work.task.startswith("lmworker."):
            for holder in (work, *body):
                for errback in _linked(holder, "link_error"):
                    self._check_errback(errback)
        linked = [*_linked(work, "link"), *_linked(work, "link_error")]
        for part in (*getattr(work, "tasks", ()), *body, *linked):
            self.route(part)
        if not (work.subtask_type or work.options.get("queue")):
            task = self._app.tasks.get(work.task)
            own = {"queue": task.queue} if getattr(task, "queue", None) else {}
            found = self._app.amqp.router.route(own, work.task, work.args, work.kwargs, task)
            work.set(queue=found["queue"].name)
        return work

    def _check_errback(self, errback: Signature) -> None:
        """Celery passes a request, an error and a traceback only within the worker that failed."""
        if (task := self._app.tasks.get(errback.task)) and not errback.immutable:
            try:
                inspect.signature(task.run).bind("id", *errback.args, **errback.kwargs)
            except TypeError:
                raise InvalidRequest(
                    f"link_error: {errback.task} will get only the failed task's id; "
                    "give its other parameters defaults"
                ) from None

    def _call(self, method: str, fields: Mapping[str, Any]) -> Signature:
        given = with_files_read(fields, self._settings.max_request_bytes)
        return self._signature(method, validate(requests.CALLS[method], given, self._settings), {})

    def _signature(self, method: str, kwargs: Mapping[str, Any], more: dict[str, Any]) -> Signature:
        task = f"lmworker.{method}"
        options = {"queue": Queue(self._settings.queue).lane_for(task).name, "serializer": "json"}
        options |= {"argsrepr": "()", "kwargsrepr": "(hidden)"}  # from any monitor of the app's
        return Signature(task, (), dict(kwargs), options | more, app=self._app)


def _linked(work: Signature, option: str) -> list[Signature]:
    linked = work.options.get(option) or []
    return list(linked) if isinstance(linked, list | tuple) else [linked]
