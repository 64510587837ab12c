"""A route is declared once, for serving it and for `/openapi.json`."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.responses import Response

from lmworker.protocol.requests import EnqueueFields

Handler = Callable[..., Awaitable[Response]]
"""It takes the `Gateway`, the request, and each parameter of the path by name."""
_Handler = TypeVar("_Handler", bound=Handler)


@dataclass(frozen=True)
class JobBody:
    """A request with some fields of its own, and some of a job's."""

    name: str
    own: type
    job_fields: Collection[str]
    required: tuple[str, ...] = ()
    """Those of the job's fields that it must have."""
    task: type = EnqueueFields
    """Where the job's fields are declared."""


@dataclass(frozen=True)
class Route:
    """The types here only describe it. Its handler does the checking."""

    method: str
    path: str
    handler: Handler
    name: str
    """Its name in a generated client."""
    body: type | JobBody | None = None
    form: type | None = None
    query: type | None = None
    reply: Any = None
    stream: Any = None
    """The type of the data of its server-sent events."""
    other_reply: str | None = None
    """The media type of a reply that is not JSON."""
    status: int = 200
    takes_idempotency_key: bool = False
    needs_key: bool = True


class Routes(list[Route]):
    """One module's routes. Call it to get a decorator that adds one."""

    def __call__(self, request_line: str, **facts: Any) -> Callable[[_Handler], _Handler]:
        method, path = request_line.split()

        def add(handler: _Handler) -> _Handler:
            self.append(Route(method, path, handler, **{"name": handler.__name__, **facts}))
            return handler

        return add
