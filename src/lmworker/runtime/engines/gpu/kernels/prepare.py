"""What a step does before its first layer, so that the host need send only what has changed."""

import triton
import triton.language as tl
from torch import Tensor

from lmworker.runtime.engines.batched.pages import PAGE

_TILE = 128


def prepare(
    ids: Tensor, sources: Tensor, sampled: Tensor, slots: Tensor, entries: Tensor, pages: Tensor
) -> None:
    """Fill in the `ids` that the host did not know, and enter each token's page in `pages`.

    A token whose source is not negative takes that row of `sampled`. Its page goes in
    `pages[entry]`.
    """
    _prepare[(triton.cdiv(len(ids), _TILE),)](
        ids, sources, sampled, slots, entries, pages, len(ids), PAGE=PAGE, TILE=_TILE
    )


@triton.jit(do_not_specialize=["count"])
def _prepare(
    ids: tl.tensor,
    sources: tl.tensor,
    sampled: tl.tensor,
    slots: tl.tensor,
    entries: tl.tensor,
    pages: tl.tensor,
    count: int,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)
    exists = token < count
    source = tl.load(sources + token, exists, -1)
    # A row that failed has -1. Its job is over, but its id must still be in the vocabulary.
    found = tl.maximum(tl.load(sampled + source, source >= 0, 0), 0)
    tl.store(ids + token, found, source >= 0)
    page = tl.load(slots + token, exists, 0) // PAGE
    tl.store(pages + tl.load(entries + token, exists, 0), page, exists)
