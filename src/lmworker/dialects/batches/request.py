"""A request to create a batch."""

import re
from collections.abc import Mapping
from typing import Any

from lmworker.dialects.batches import shapes
from lmworker.dialects.fields import Json, read_shape, split_body, without_nulls
from lmworker.errors import InvalidRequest, TooLarge
from lmworker.protocol import bounded_json

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MOST_METADATA_BYTES = 2**15


def read_batch_request(body: Mapping[str, Any]) -> Json:
    """Its fields, checked."""
    fields, _ = split_body(shapes.BatchOptions, without_nulls(dict(body)), ())
    window_seconds(fields["completion_window"])
    if "output_expires_after" in fields:
        given = fields["output_expires_after"]
        fields["output_expires_after"] = read_shape(
            shapes.ExpiresAfter, given, "output_expires_after"
        )
    try:
        metadata_bytes = len(bounded_json.dumps(fields.get("metadata")))
    except ValueError:
        raise InvalidRequest("has a lone surrogate", field="metadata") from None
    if metadata_bytes > _MOST_METADATA_BYTES:
        raise TooLarge(f"larger than {_MOST_METADATA_BYTES} bytes", field="metadata")
    return fields


def window_seconds(completion_window: str) -> int:
    """OpenAI has only `24h`."""
    match = re.fullmatch(r"([0-9]{1,9})([smhd])", completion_window)
    seconds = int(match[1]) * _UNITS[match[2]] if match else 0
    if not 0 < seconds <= shapes.LONGEST_EXPIRY:
        raise InvalidRequest(
            "should be a number and s, m, h or d, such as 24h, and at most 30d",
            field="completion_window",
        )
    return seconds
