"""A request's texts as the ids that an encoder reads."""

import itertools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer, normalizers

from lmworker.errors import ConfigError, ContextLength, InvalidRequest, Unsupported
from lmworker.protocol.encodings import texts_of
from lmworker.runtime.encoders.encoding import Text
from lmworker.runtime.encoders.recipe import Recipe

_CHARACTERS_PER_TOKEN = 8
"""A first guess at how much of a very long text has to be tokenized."""
_SPARE_TOKENS = 16
"""Cutting a text can change its last few tokens."""
_AT_ONCE = 256


class _Frame:
    """The special tokens that a tokenizer puts around one text, or around a pair."""

    def __init__(self, tokenizer: Any, count: int) -> None:
        sample = tokenizer.encode(*["a"] * count)
        tokens = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        self._runs = []
        """Each is a text's place in the pair or else None, some special ids, and their types."""
        for place, run in itertools.groupby(tokens, lambda token: token[0]):
            _, ids, types = zip(*run, strict=True)
            self._runs.append((place, ids, types))
        self.size = sample.sequence_ids.count(None)
        self.opening = sample.sequence_ids.index(0)
        self._has_types = any(sample.type_ids)

    def around(self, *parts: Sequence[int]) -> Text:
        ids = array("i")
        type_ids = array("b")
        for place, own_ids, types in self._runs:
            ids.extend(own_ids if place is None else parts[place])
            if self._has_types:
                type_ids.extend(types if place is None else types[:1] * len(parts[place]))
        return Text(ids, type_ids)


class TextReader:
    """Any thread may call it. A special token that is typed in a text stays ordinary text."""

    def __init__(self, tokenizer: Any, recipe: Recipe, max_length: int) -> None:
        """`tokenizer` is transformers'."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ConfigError("an encoder needs a tokenizer.json", field="model")
        own = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        own.no_padding()
        own.no_truncation()
        own.encode_special_tokens = True
        if recipe.lower_case:
            steps = [normalizers.Lowercase(), *filter(None, [own.normalizer])]
            own.normalizer = normalizers.Sequence(steps)
        self.tokenizer = own
        self.max_length = max_length
        self._recipe = recipe
        self._keeps_the_end = tokenizer.truncation_side == "left"
        self._special_tokens = tokenizer.all_special_tokens
        self._frame = _Frame(own, 2 if recipe.kind == "reranker" else 1)
        self._room = max_length - self._frame.size
        if self._room < 2:
            raise ConfigError("leaves no room for a text", field="max_context")

    def read(self, request: Mapping[str, Any]) -> list[Text]:
        """Raises for the first text that is too long, unless the request has `truncate`."""
        return list(self._pairs(request) if "documents" in request else self._singles(request))

    def _singles(self, request: Mapping[str, Any]) -> Iterator[Text]:
        prompt = self._prompt(request)
        unpooled = 0
        if prompt and not self._recipe.pools_prompt:
            unpooled = self._frame.opening + len(next(self._ids_of([prompt])))
        for index, ids in enumerate(self._ids_of([prompt + text for text in texts_of(request)])):
            field = f"input[{index}]"
            if len(ids) > self._room and not request.get("truncate"):
                raise self._too_long(field, "is")
            text = self._frame.around(self._cut(ids, self._room))
            if len(text.ids) <= unpooled:
                raise InvalidRequest("has no tokens", field=field)
            yield text._replace(unpooled=unpooled)

    def _pairs(self, request: Mapping[str, Any]) -> Iterator[Text]:
        query = next(self._ids_of([self._prompt(request) + request["query"]]))
        most = request.get("max_tokens_per_doc")
        may_cut = request.get("truncate") or most is not None
        if len(query) >= self._room and not may_cut:
            raise self._too_long("query", "is")
        for index, ids in enumerate(self._ids_of(request["documents"])):
            field = f"documents[{index}]"
            document = self._cut(ids, most or len(ids))
            if len(query) + len(document) > self._room and not may_cut:
                raise self._too_long(field, "and the query are")
            first, second = _shares(len(query), len(document), self._room)
            text = self._frame.around(self._cut(query, first), self._cut(document, second))
            if not text.ids:
                raise InvalidRequest("has no tokens", field=field)
            yield text

    def _prompt(self, request: Mapping[str, Any]) -> str:
        prompts = self._recipe.prompts
        name = request.get("prompt_name", self._recipe.default_prompt)
        if name is None:
            return ""
        if name not in prompts:
            known = ", ".join(sorted(prompts)) or "none"
            hint = f"it has {known}"
            raise InvalidRequest("the model has no such prompt", field="prompt_name", hint=hint)
        if any(token in prompts[name] for token in self._special_tokens):
            raise Unsupported("that prompt has a special token", field="prompt_name")
        return prompts[name]

    def _ids_of(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Each text's ids. Of one that is far too long, only enough to show that."""
        enough = self._room + _SPARE_TOKENS
        first_guess = enough * _CHARACTERS_PER_TOKEN
        for start in range(0, len(texts), _AT_ONCE):
            some = texts[start : start + _AT_ONCE]
            starts = [self._cut(text, first_guess) for text in some]
            for text, ids in zip(some, self._tokenize(starts), strict=True):
                length = first_guess
                found = ids
                while len(found) < enough and length < len(text):
                    length *= 4
                    [found] = self._tokenize([self._cut(text, length)])
                yield found

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encodings]

    def _cut(self, whole: Any, length: int) -> Any:
        return whole[max(0, len(whole) - length) :] if self._keeps_the_end else whole[:length]

    def _too_long(self, field: str, verb: str) -> ContextLength:
        return ContextLength(
            f"{verb} longer than the model's {self.max_length} tokens",
            field=field,
            hint="split it, or set truncate",
        )


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of a pair keeps. The longer is cut first, as in transformers."""
    if first + second <= room:
        return first, second
    of_the_shorter = min(first, second, room // 2)
    if first > second:
        return room - of_the_shorter, of_the_shorter
    return of_the_shorter, room - of_the_shorter
