"""A loaded embedding model or cross-encoder."""

from collections.abc import Mapping
from typing import Any, NoReturn

from lmworker.errors import InvalidRequest, TooLarge, Unsupported
from lmworker.protocol.encodings import texts_of
from lmworker.protocol.requests import DetokenizeFields, TokenizeFields
from lmworker.protocol.results import Capabilities, DetokenizeResult, TokenizeResult
from lmworker.protocol.task_table import EMBED, RERANK
from lmworker.runtime.encoders.encoding import Encoding
from lmworker.runtime.encoders.engine import EncoderEngine
from lmworker.runtime.encoders.recipe import Recipe
from lmworker.runtime.encoders.texts import TextReader
from lmworker.runtime.model.info import ModelInfo
from lmworker.runtime.renderers.none import NoRenderer
from lmworker.runtime.runtime import Runtime
from lmworker.settings import Settings

_BYTES_PER_NUMBER = 4
_MOST_TOKENIZED = 2**20
"""Characters. A tokenizer needs over a hundred bytes of memory for each."""


class EncoderRuntime(Runtime):
    """It has one of the two tasks, and the tokenizer's."""

    low_priority_slots = 8

    def __init__(
        self,
        model: ModelInfo,
        recipe: Recipe,
        reader: TextReader,
        engine: EncoderEngine,
        dimensions: int | None,
        settings: Settings,
    ) -> None:
        super().__init__(model, NoRenderer(), engine, settings=settings)
        self._recipe = recipe
        self._reader = reader
        self._engine = engine
        self._dimensions = dimensions
        self._task = RERANK if recipe.kind == "reranker" else EMBED
        self._most_bytes = settings.max_request_bytes

    def encode(self, request: Mapping[str, Any]) -> Encoding:
        """Tokenize a job's texts, and give them to the engine."""
        asked = RERANK if "documents" in request else EMBED
        if asked is not self._task:
            self._refuse(asked.name)
        if self._dimensions:
            self._check_size(request, self._dimensions)
        encoding = Encoding(self.model.name, request, self._reader.read(request))
        self._engine.add(encoding)
        return encoding

    def pictures(self, *_: Any) -> NoReturn:
        """Refuse. Every `generate` job starts here."""
        self._refuse("generate")

    def prefill(self, *_: Any) -> NoReturn:
        """Refuse."""
        self._refuse("cache_prefill")

    def render(self, *_: Any) -> NoReturn:
        """Refuse."""
        self._refuse("render")

    def tokenize(self, request: TokenizeFields) -> TokenizeResult:
        """A text's ids, as a caller needs them to split a document."""
        if others := request.keys() - {"text", "add_special_tokens"}:
            raise Unsupported("this model reads only plain text", field=min(others))
        if len(request["text"]) > _MOST_TOKENIZED:
            raise TooLarge(f"longer than {_MOST_TOKENIZED} characters", field="text")
        adds = request.get("add_special_tokens", True)
        [found] = self._reader.tokenizer.encode_batch_fast([request["text"]], False, adds)
        return TokenizeResult(token_ids=found.ids, token_count=len(found))

    def detokenize(self, request: DetokenizeFields) -> DetokenizeResult:
        """The text of some ids."""
        self.model.check_ids("token_ids", request["token_ids"])
        skips = request.get("skip_special_tokens", False)
        return DetokenizeResult(text=self._reader.tokenizer.decode(request["token_ids"], skips))

    def capabilities(self) -> Capabilities:
        """What this runtime serves."""
        own = {
            "model_kind": self._recipe.kind,
            "methods": [self._task.name, "tokenize", "detokenize", "capabilities"],
            "options": sorted(self._task.request.__annotations__),
            "roles": [],
            "dimensions": self._dimensions,
            "prompts": self._recipe.prompts,
        }
        return super().capabilities().model_copy(update=own)

    def _check_size(self, request: Mapping[str, Any], own: int) -> None:
        dimensions = request.get("dimensions", own)
        if dimensions > own:
            raise InvalidRequest(f"this model's vectors have only {own}", field="dimensions")
        most = self._most_bytes // (dimensions * _BYTES_PER_NUMBER)
        if len(texts_of(request)) > most:
            raise TooLarge(
                f"more than {most} texts, whose vectors would pass max_request_bytes",
                field="input",
                hint="send them as several jobs, as lmworker's clients do",
            )

    def _refuse(self, task: str) -> NoReturn:
        raise Unsupported(f"{self.model.name} can {self._task.name}, and cannot {task}")
