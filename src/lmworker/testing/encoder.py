"""The scripted worker's vectors and scores. Texts that share words are near each other."""

import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

from lmworker.errors import ContextLength, InvalidRequest
from lmworker.protocol.encodings import pack, texts_of
from lmworker.runtime.encoders.encoding import Encoding, Text

DIMENSIONS = 256


def encode(model: str, request: Mapping[str, Any], context_length: int) -> Encoding:
    """A job that has all its outputs already. One token is one byte."""
    if request.get("dimensions", 0) > DIMENSIONS:
        raise InvalidRequest(f"this model's vectors have only {DIMENSIONS}", field="dimensions")
    field = "documents" if "documents" in request else "input"
    given = request["documents"] if field == "documents" else texts_of(request)
    query = request.get("query", "")
    room = context_length - len(query.encode())
    may_cut = request.get("truncate") or "max_tokens_per_doc" in request
    for index, text in enumerate(given):
        if len(text.encode()) > room and not may_cut:
            raise ContextLength(
                f"is longer than the model's {context_length} tokens",
                field=f"{field}[{index}]",
                hint="split it, or set truncate",
            )
    most = max(0, min(room, request.get("max_tokens_per_doc", room)))
    kept = [text.encode()[:most] for text in given]

    encoding = Encoding(model, request, [Text(query.encode() + text) for text in kept])
    for index, text in enumerate(kept):
        vector = _vector(text.decode(errors="ignore"), request.get("dimensions", DIMENSIONS))
        if field == "input":
            encoding.give(index, pack(vector))
        else:
            pairs = zip(vector, _vector(query, DIMENSIONS), strict=True)
            encoding.give(index, sum(a * b for a, b in pairs))
    return encoding


def _vector(text: str, dimensions: int) -> list[float]:
    """Each word adds to the one number that its hash chooses. The vector has length 1."""
    counts = [0] * dimensions
    for word in re.findall(r"\w+", text.lower()) or [""]:
        counts[zlib.crc32(word.encode()) % dimensions] += 1
    length = math.hypot(*counts)
    return [count / length for count in counts]
