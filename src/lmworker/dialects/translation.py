"""What a dialect gives to whoever runs its requests: the gateway, or a batch."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from lmworker.dialects.fields import Json
from lmworker.errors import Error
from lmworker.protocol.events import Event
from lmworker.protocol.results import GenerateResult


class Translation(Protocol):
    """One request as its jobs, and their results or events as its reply."""

    @property
    def model(self) -> str:
        """The model that the request names."""

    @property
    def jobs(self) -> Sequence[Json]:
        """The arguments of `Client.generate` for each job."""

    @property
    def streams(self) -> bool:
        """Whether the request asks for a stream."""

    @property
    def field_names(self) -> Mapping[str, str]:
        """What the dialect calls those of a job's fields that it has another name for."""

    def whole(self, results: Sequence[GenerateResult]) -> Json:
        """The reply to a request that does not stream."""

    def events(self, index: int, event: Event) -> list[Json]:
        """What an event of one job adds to the stream. It may raise the job's failure."""

    def broken_off(self, error: Error) -> Json:
        """The last event of a stream that cannot go on."""
