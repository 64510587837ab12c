"""lmworker's tasks as signatures of your own Celery app, for chains, groups and chords."""

import inspect
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, Unpack

from celery import Celery, Signature, chord, group

from lmworker.errors import ConfigError, InvalidRequest
from lmworker.journal.layout import Layout
from lmworker.journal.message import LAYOUT, TENANT
from lmworker.journal.queue import Queue
from lmworker.protocol import requests, task_table
from lmworker.protocol.task_table import Task
from lmworker.protocol.validation import validate, validate_partial
from lmworker.settings import ClientSettings

__all__ = ["Signatures"]

_Work = TypeVar("_Work", bound=Signature)
_AS_CELERY_HAS_IT = {"job_id": "task_id", "priority": "priority", "expires": "expires"}
_JSON = {"json", "application/json"}
_PICKLE = {"pickle", "application/x-python-serialize"}


class Signatures:
    """Makes signatures of lmworker's tasks on your Celery app, without changing the app.

        lm = Signatures(app)
        work = lm.render(messages=messages) | lm.generate(max_tokens=200) | save.s()
        lm.route(work).delay()

    Each method validates its fields at once, and sends nothing. The tasks' results are dicts.

    Args:
        app: Your app. Its broker must be the workers' Redis, and so must any result backend.
        queue: The queue, which serves one model.
        **settings: Other client settings, such as `max_request_bytes`. Whatever is left out comes
            from the `LMWORKER_*` variables.

    Raises:
        ConfigError: a setting is unknown or wrong, or the app has a `global_keyprefix` or uses
            Celery's protocol 1.
    """

    def __init__(self, app: Celery, queue: str | None = None, **settings: Any) -> None:
        self._app = app
        self._settings = ClientSettings.load({"queue": queue, **settings})
        _check_configuration(app)

    def generate(self, **fields: Unpack[requests.EnqueueFields]) -> Signature:
        """Return a signature that generates an answer.

        Without `prompt` or `messages`, the prompt is the result of the task before it in a chain:
        a string, token ids, messages, or the result of `render` or `tokenize`.

        Args:
            **fields: Any fields of the `generate` task, such as `max_tokens`. Also the options
                `job_id`, `priority` and `expires`.

        Raises:
            InvalidRequest: a field is unknown or wrong, or `unread_timeout` is given.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
        """
        request = validate_partial(fields, self._settings)
        if "unread_timeout" in request:
            raise InvalidRequest(
                "only lmworker's own clients can ask for it", field="unread_timeout"
            )
        options = {
            new: request.pop(old) for old, new in _AS_CELERY_HAS_IT.items() if old in request
        }
        return self._signature(task_table.GENERATE, request, options)

    def embed(self, **fields: Any) -> Signature:
        """Return a signature that gives a vector for each text.

        Without `input`, that is the result of the task before it in a chain: a text, a list of
        texts, or the result of `generate`.

        Args:
            **fields: Any fields of the `embed` task, such as `input` and `truncate`.

        Raises:
            InvalidRequest: a field is unknown or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
        """
        return self._with_texts_to_come(task_table.EMBED, fields, "input")

    def rerank(self, **fields: Any) -> Signature:
        """Return a signature that ranks documents.

        Without `documents`, those are the result of the task before it in a chain.

        Args:
            **fields: `query`, and any other field of the `rerank` task, such as `top_n`.

        Raises:
            InvalidRequest: a field is unknown, missing or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
        """
        return self._with_texts_to_come(task_table.RERANK, fields, "documents")

    def render(self, **fields: Unpack[requests.RenderFields]) -> Signature:
        """Return a signature that renders a conversation. A `generate` can follow it in a chain.

        Args:
            **fields: `messages`, and any other field of the `render` task, such as `tools`.

        Raises:
            InvalidRequest: a field is unknown, missing or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
        """
        return self._call(task_table.RENDER, fields)

    def tokenize(self, **fields: Unpack[requests.TokenizeFields]) -> Signature:
        """Return a signature that gives token ids. A `generate` can follow it in a chain.

        Args:
            **fields: `text` or `messages`, and any other field of the `tokenize` task.

        Raises:
            InvalidRequest: a field is unknown, missing or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
        """
        return self._call(task_table.TOKENIZE, fields)

    def detokenize(self, **fields: Unpack[requests.DetokenizeFields]) -> Signature:
        """Return a signature that gives the text of some token ids.

        Args:
            **fields: `token_ids`, and optionally `skip_special_tokens`.

        Raises:
            InvalidRequest: a field is unknown, missing or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
        """
        return self._call(task_table.DETOKENIZE, fields)

    def cache_prefill(self, **fields: Unpack[requests.CachePrefillFields]) -> Signature:
        """Return a signature that saves a prefix as a prompt cache.

        Its result is not a prompt, so a `generate` that follows it in a chain must be immutable:

            lm.generate(prompt=text, cache=name).set(immutable=True)

        Args:
            **fields: `name`, `prompt` or `messages`, and any other field of the `cache_prefill`
                task.

        Raises:
            InvalidRequest: a field is unknown, missing or wrong.
            TooLarge: the request is past a limit, such as `max_request_bytes`.
        """
        return self._call(task_table.CACHE_PREFILL, fields)

    def route(self, work: _Work) -> _Work:
        """Write your app's queues into your own tasks of a workflow, and return it.

        An lmworker worker sends the next task, and it does not know your `task_routes`.

        Args:
            work: A signature, chain, group or chord, with its callbacks. It is changed in place.

        Raises:
            InvalidRequest: an error callback needs more arguments than the failed task's id.
            ConfigError: the app's `accept_content` has neither JSON nor pickle.
        """
        _make_eager(work)
        body = [work.body] if isinstance(work, chord) and work.body else []
        if work.subtask_type or _is_ours(work):
            for holder in (work, *body):
                for errback in _linked(holder, "link_error"):
                    self._check_errback(errback)
        for follower in _sent_by_lmworker(work):
            self._choose_serializer(follower)
        linked = [*_linked(work, "link"), *_linked(work, "link_error")]
        for part in (*_members(work), *body, *linked):
            self.route(part)
        if not (work.subtask_type or work.options.get("queue")):
            task = self._app.tasks.get(work.task)
            own = {"queue": task.queue} if getattr(task, "queue", None) else {}
            found = self._app.amqp.router.route(own, work.task, work.args, work.kwargs, task)
            work.set(queue=found["queue"].name)
        return work

    def _choose_serializer(self, follower: Signature) -> None:
        """A worker sends JSON unless it is told otherwise, and the app may not accept that."""
        accepted = set(self._app.conf.accept_content or _JSON)
        if _is_ours(follower) or accepted & _JSON:
            return
        if not accepted & _PICKLE:
            raise ConfigError(
                f"add 'json', as an lmworker worker will send {follower.task}",
                field="accept_content",
            )
        follower.set(serializer="pickle")

    def _check_errback(self, errback: Signature) -> None:
        """Celery passes a request, an error and a traceback only within the worker that failed."""
        if (task := self._app.tasks.get(errback.task)) and not errback.immutable:
            try:
                inspect.signature(task.run).bind("id", *errback.args, **errback.kwargs)
            except TypeError:
                raise InvalidRequest(
                    f"{errback.task} will get only the failed task's id",
                    field="link_error",
                    hint="give its other parameters defaults",
                ) from None

    def _call(self, task: Task[Any], fields: Mapping[str, Any]) -> Signature:
        request = validate(task.request, fields, self._settings, read_files=True)
        return self._signature(task, request, {})

    def _with_texts_to_come(
        self, task: Task[Any], fields: Mapping[str, Any], name: str
    ) -> Signature:
        if fields.get(name) is not None:
            return self._call(task, fields)
        request = validate(task.request, {**fields, name: [""]}, self._settings)
        del request[name]
        return self._signature(task, request, {})

    def _signature(
        self, task: Task[Any], kwargs: Mapping[str, Any], more: dict[str, Any]
    ) -> Signature:
        queue = Queue(self._settings.queue).queue_for(task.celery_name)
        options: dict[str, Any] = {"queue": queue.name, "serializer": "json"}
        options |= {"argsrepr": "()", "kwargsrepr": "(hidden)"}  # from any monitor of the app's
        if self._app.conf.task_compression:
            # A message cannot turn the app's compression off, and a worker lacks some methods.
            options["compression"] = "gzip"
        layout = Layout.from_options(self._app.conf.broker_transport_options or {})
        headers: dict[str, Any] = {} if layout == Layout() else {LAYOUT: layout.as_options()}
        if "tenant" in kwargs:
            headers[TENANT] = kwargs["tenant"]
        if headers:
            options["headers"] = headers
        return Signature(task.celery_name, (), dict(kwargs), options | more, app=self._app)


def _check_configuration(app: Celery) -> None:
    for name in ("broker_transport_options", "result_backend_transport_options"):
        if (app.conf.get(name) or {}).get("global_keyprefix"):
            raise ConfigError("workers cannot see keys with a global_keyprefix", field=name)
    if app.conf.task_protocol != 2:
        raise ConfigError("workers accept only Celery's protocol 2", field="task_protocol")
    # This is no error, since an app need not read the results through Celery.
    if app.conf.result_backend and app.conf.result_serializer != "json":
        warnings.warn(
            f"result_serializer: lmworker's results are JSON, which this app would decode as "
            f"{app.conf.result_serializer}; set it to 'json', or read them with Client.job(id)",
            stacklevel=3,
        )


def _make_eager(work: Signature) -> None:
    """Celery 5.3 gives a chord's body its results out of order if the header is a generator."""
    if isinstance(work, chord) and isinstance(work.tasks, group):
        work = work.tasks
    if isinstance(work, chord | group):
        work.tasks = list(work.tasks)


def _is_ours(work: Signature) -> bool:
    return bool(work.task.startswith("lmworker."))


def _sent_by_lmworker(work: Signature) -> Iterator[Signature]:
    """The tasks that come straight after one of ours, at the top level of a workflow."""
    steps = [(work, each) for name in ("link", "link_error") for each in _linked(work, name)]
    if work.subtask_type == "chain":
        steps += itertools.pairwise(work.tasks)
    elif isinstance(work, chord) and work.body:
        steps += [(part, work.body) for part in _members(work)]
    for before, after in steps:
        if any(_is_ours(task) for task in _last_tasks(before)):
            yield from _first_tasks(after)


def _first_tasks(work: Signature) -> Iterator[Signature]:
    if not work.subtask_type:
        yield work
        return
    parts = _members(work)
    for part in parts[:1] if work.subtask_type == "chain" else parts:
        yield from _first_tasks(part)


def _last_tasks(work: Signature) -> Iterator[Signature]:
    if not work.subtask_type:
        yield work
        return
    parts = [work.body] if isinstance(work, chord) and work.body else _members(work)
    for part in parts[-1:] if work.subtask_type == "chain" else parts:
        yield from _last_tasks(part)


def _members(work: Signature) -> list[Signature]:
    """The steps of a chain, or the tasks of a group or of a chord's header."""
    tasks = getattr(work, "tasks", ())
    return list(getattr(tasks, "tasks", tasks))


def _linked(work: Signature, option: str) -> list[Signature]:
    linked = work.options.get(option) or []
    return list(linked) if isinstance(linked, list | tuple) else [linked]
