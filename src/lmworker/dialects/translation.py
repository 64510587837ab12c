"""What a dialect gives to whoever runs its requests: the gateway, or a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from lmworker.dialects.fields import Json
from lmworker.errors import Error
from lmworker.protocol.events import Event


class Translation(Protocol):
    """One request as its jobs, and their results as its reply."""

    @property
    def model(self) -> str:
        """The model that the request names."""

    @property
    def jobs(self) -> Sequence[Json]:
        """Each job's fields, with any options for its queueing."""

    @property
    def field_names(self) -> Mapping[str, str]:
        """What the dialect calls those of a job's fields that it has another name for."""

    def whole(self, results: Sequence[Any]) -> Json:
        """The reply to a request that does not stream."""


class StreamingTranslation(Translation, Protocol):
    """That of a request for an answer, which can also come as a stream."""

    @property
    def streams(self) -> bool:
        """Whether the request asks for a stream."""

    def events(self, index: int, event: Event) -> list[Json]:
        """What an event of one job adds to the stream. It may raise the job's failure."""

    def broken_off(self, error: Error) -> Json:
        """The last event of a stream that cannot go on."""
