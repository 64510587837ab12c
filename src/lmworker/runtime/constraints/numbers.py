"""Gives JSON's numbers an end.

JSON lets a number have any count of digits, and no schema can limit those of a fraction or an
exponent. So a model that repeats a digit would write one number until its tokens ran out.
"""

import itertools
import re
import string
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher

_MOST_DIGITS = {"whole": 40, "fraction": 20, "exponent": 3}
"""Enough for a 128-bit integer, and for any double as Python or JavaScript prints it."""
_LAST_NUMBER = re.compile(
    rb'(?<![\w".+-])-?(?P<whole>\d+)(?:\.(?P<fraction>\d+))?(?:[eE][+-]?(?P<exponent>\d+))?\Z'
)
_KEPT_BYTES = 256
_AFTER_A_NUMBER = ",}]\n<"
"""The last two start the tags that close a parameter, in the formats that have those."""
_ONLY_IN_TEXT = '"x'
_LAST_DIGITS = [
    *string.digits,
    *map("".join, itertools.product(string.digits, repeat=2)),
    *("0" * count for count in range(3, 10)),
]
"""Ways to finish a number that is not valid yet, as under `multipleOf`. The shortest are first."""
_SEARCH_SPAN = 32
"""How far past the limit those are tried. Trying takes milliseconds, on the engine's thread."""


class NumberLimit:
    """Narrows a grammar's masks once the answer ends in a number with too many digits.

    It does not parse the answer. What the grammar allows next tells a number from digits in a
    string or in reasoning, whatever format the JSON stands in.
    """

    def __init__(self, tokenizer: Any, matcher: LLMatcher, primer: str) -> None:
        self._tokenizer = tokenizer
        self._matcher = matcher
        self.ending = primer.encode()[-_KEPT_BYTES:]
        """The last bytes that `matcher` has consumed."""

    def add(self, token: int) -> None:
        """Follow a token that the matcher has consumed."""
        self.ending = (self.ending + self._tokenizer.decode_bytes([token]))[-_KEPT_BYTES:]

    def is_reached(self) -> bool:
        """Whether the last digits are too many, if they are a number's."""
        return self._digits_past_the_limit() is not None

    def narrow(self, mask: bytes) -> bytes:
        """The matcher's next mask, without the digits that would only make a long number longer."""
        excess = self._digits_past_the_limit()
        if excess is None or any(map(self._allows, _ONLY_IN_TEXT)):
            return mask
        candidates = ["", *_LAST_DIGITS] if excess < _SEARCH_SPAN else [""]
        last_digits = next(filter(self._can_end_after, candidates), None)
        if last_digits is None:  # the schema needs more digits, or these are a string's
            return mask
        bits = np.frombuffer(mask, np.uint8)
        if last_digits:
            narrowed = bits & self._tokens_matching(last_digits[0])
        else:
            narrowed = bits & ~self._starting_with_a_digit
        return narrowed.tobytes() if narrowed.any() else mask

    def _digits_past_the_limit(self) -> int | None:
        if not self.ending[-1:].isdigit():
            return None
        number = _LAST_NUMBER.search(self.ending)
        if number is None or number.lastgroup is None:
            return None
        excess = len(number[number.lastgroup]) - _MOST_DIGITS[number.lastgroup]
        return excess if excess >= 0 else None

    def _can_end_after(self, digits: str) -> bool:
        if not self._allows(digits):
            return False
        if any(self._allows(digits + character) for character in _AFTER_A_NUMBER):
            return True
        ahead = self._matcher.deep_copy()
        ahead.consume_tokens(self._tokenizer.greedy_tokenize(digits))
        return ahead.is_accepting()

    def _allows(self, text: str) -> bool:
        tokens = self._tokenizer.greedy_tokenize(text)
        return self._matcher.validate_tokens(tokens) == len(tokens)

    @cached_property
    def _starting_with_a_digit(self) -> Any:
        return self._tokens_matching("[0-9](?s:.*)")

    def _tokens_matching(self, regex: str) -> Any:
        """A bit for each token that can start a match."""
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_regex(regex), log_level=0)
        return np.frombuffer(matcher.compute_bitmask(), np.uint8)
