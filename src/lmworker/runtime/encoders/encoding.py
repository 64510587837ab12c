"""One `embed` or `rerank` job inside a worker."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lmworker.errors import Error
from lmworker.protocol.encodings import Encoded, PackedVectors
from lmworker.protocol.results import Ranked, RerankResult


class Text(NamedTuple):
    """What the model reads in one go: a text, or a query and a document."""

    ids: Sequence[int]
    type_ids: Sequence[int] = ()
    """Which part of a pair each token is in. If it is empty, they are all 0."""
    unpooled: int = 0
    """How many tokens at its start are a prompt that pooling leaves out."""


class Encoding:
    """The engine's thread takes its texts and gives their outputs. The task's thread waits."""

    def __init__(self, model: str, request: Mapping[str, Any], texts: Sequence[Text]) -> None:
        self.request = request
        self.texts = texts
        self.tokens = sum(len(text.ids) for text in texts)
        self.tokens_read = 0
        self.unread = sorted(range(len(texts)), key=lambda index: len(texts[index].ids))
        """The indices of the texts that no step has taken. Like lengths come together."""
        self._model = model
        self._outputs: dict[int, Any] = {}
        self._error: Error | None = None
        self._over = threading.Event()

    @property
    def over(self) -> bool:
        """Whether it needs no more steps."""
        return self._over.is_set()

    def give(self, index: int, output: str | float) -> None:
        """Take a text's packed vector, or a pair's score."""
        self._outputs[index] = output
        self.tokens_read += len(self.texts[index].ids)
        if len(self._outputs) == len(self.texts):
            self._over.set()

    def fail(self, error: Error) -> None:
        """End it with an error."""
        self._error = self._error or error
        self._over.set()

    def halt(self) -> None:
        """Have the engine drop it."""
        self._over.set()

    def wait(self, seconds: float) -> bool:
        """Whether it is over within this time."""
        return self._over.wait(seconds)

    def result(self) -> Encoded:
        """Once it has run to its end: its result, or raise its error."""
        if self._error:
            raise self._error
        outputs = [self._outputs[index] for index in range(len(self.texts))]
        if "documents" not in self.request:
            return PackedVectors(
                vectors=outputs,
                prompt_tokens=self.tokens,
                model=self._model,
                encoding_format=self.request.get("encoding_format", "float"),
            )
        order = sorted(range(len(outputs)), key=lambda index: -outputs[index])
        best = order[: self.request.get("top_n")]
        ranked = [Ranked(index=index, relevance_score=outputs[index]) for index in best]
        return RerankResult(results=ranked, prompt_tokens=self.tokens, model=self._model)
