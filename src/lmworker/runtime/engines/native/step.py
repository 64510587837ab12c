"""A step's spans as arrays. The kernels check no index, so this does."""

from typing import NamedTuple

import numpy as np

from lmworker.runtime.engines.batched.layout import PoolSize
from lmworker.runtime.engines.batched.pages import pages_for
from lmworker.runtime.engines.batched.runner import PictureRows
from lmworker.runtime.engines.batched.sequence import (
    EMPTY_STATE,
    FIRST_STATE,
    Sequence,
    Span,
    rows_by_adapter,
)
from lmworker.runtime.engines.native.simd import Array

FIRST, END, SOURCE, TARGET = range(4)
"""The columns of `Step.spans`: a span's range of tokens, and the slots of its state."""

ADDRESS, ROW, OTHER_ROW = range(3)
"""The columns of a pair: an adapter's table, and two rows that have it, or one row twice."""

_NO_PAIRS = np.zeros((0, 3), np.int64)
_NO_PICTURES = np.zeros((0, 0, 0), np.float32)


class Step(NamedTuple):
    """What every kernel may read. An axis of 2 has the full layers' and then the windowed ones'."""

    ids: Array  # [tokens]
    positions: Array  # [tokens]
    rope_positions: Array  # [3, tokens]
    horizons: Array  # [2, tokens]: the last position that each token sees
    tables: Array  # [tokens]: where its sequence starts in `pages`
    pages: Array  # [2, pages]
    spans: Array  # [spans, 4]
    wanted: Array  # [outputs]: the tokens that need logits
    picture_tokens: Array  # [picture tokens]: their indices among the tokens
    picture_values: Array  # [1 + layers, picture tokens, hidden]: embeddings, and then additions
    token_pairs: Array = _NO_PAIRS  # [pairs, 3]: the tokens that have adapters
    output_pairs: Array = _NO_PAIRS  # the same among the outputs
    is_adapted: Array = np.zeros((2, 0), np.int64)  # [2, tokens]: of each token, and each output


def step_of(
    spans: list[Span],
    pictures: PictureRows | None,
    size: PoolSize,
    vocab_size: int,
    is_recurrent: bool,
    takes_adapters: bool = False,
) -> Step:
    """Raises `IndexError` for whatever would take a kernel outside its arrays."""
    ids: list[int] = []
    positions: list[int] = []
    rope_positions: list[int] = []
    tables: list[int] = []
    pages: list[int] = []
    window_pages: list[int] = []
    rows: list[tuple[int, int, int, int]] = []
    wanted: list[int] = []
    for span in spans:
        sequence = span.sequence
        _check_pages(span, size)
        if is_recurrent:  # a drafter's sequences have slots in the large model's pool only
            _check_slots(sequence, size)
        end = len(ids) + len(span.ids)
        rows.append((len(ids), end, sequence.state, sequence.next_state))
        ids += span.ids
        positions += range(span.start, span.end)
        rope_positions += span.rope_positions
        tables += [len(pages)] * len(span.ids)
        count = pages_for(span.end)
        pages += sequence.pages[:count]
        window_pages += (sequence.window_pages if size.window_pages else sequence.pages)[:count]
        wanted += range(end - span.outputs, end)
    step = Step(
        ids=np.array(ids, np.int64),
        positions=np.array(positions, np.int64),
        rope_positions=np.array([rope_positions] * 3, np.int64),
        horizons=np.array([positions] * 2, np.int64),
        tables=np.array(tables, np.int64),
        pages=np.array([pages, window_pages], np.int64),
        spans=np.array(rows, np.int64),
        wanted=np.array(wanted, np.int64),
        picture_tokens=np.zeros(0, np.int64),
        picture_values=_NO_PICTURES,
    )
    if takes_adapters:
        step = _with_adapters(step, spans)
    if pictures is not None:
        step = _with_pictures(step, pictures)
    if not _all_below(step.ids, vocab_size):
        raise IndexError("a token id is outside the vocabulary")
    window_size = size.window_pages or size.pages
    if not (_all_below(step.pages[0], size.pages) and _all_below(step.pages[1], window_size)):
        raise IndexError("a page is outside the pool")
    return step


def _check_pages(span: Span, size: PoolSize) -> None:
    sequence = span.sequence
    if span.start < 0 or not span.ids or span.outputs > len(span.ids):
        raise IndexError("a span lacks the tokens that it stands for")
    count = pages_for(span.end)
    if len(sequence.pages) < count or (size.window_pages and len(sequence.window_pages) < count):
        raise IndexError("a span runs past its pages")


def _check_slots(sequence: Sequence, size: PoolSize) -> None:
    slots = FIRST_STATE + size.states
    if not (EMPTY_STATE <= sequence.state < slots and EMPTY_STATE < sequence.next_state < slots):
        raise IndexError("a state's slot is outside the pool")


def _all_below(indices: Array, end: int) -> bool:
    """As unsigned numbers, the negative ones are the largest."""
    return bool(indices.view(np.uint64).max() < end)


def _with_adapters(step: Step, spans: list[Span]) -> Step:
    is_adapted = np.zeros((2, len(step.ids)), np.int64)
    kinds = []
    for kind, adapters in enumerate(rows_by_adapter(spans)):
        pairs = []
        for adapter, rows in adapters.items():
            is_adapted[kind, rows] = 1
            partners = [*rows, rows[-1]][1::2]
            pairs += [(adapter.address, *pair) for pair in zip(rows[::2], partners, strict=True)]
        kinds.append(np.array(pairs, np.int64).reshape(-1, 3))
    return step._replace(token_pairs=kinds[0], output_pairs=kinds[1], is_adapted=is_adapted)


def _with_pictures(step: Step, pictures: PictureRows) -> Step:
    tokens = np.flatnonzero(step.ids < 0)
    rows = -1 - step.ids[tokens]
    step.ids[tokens] = pictures.ids.numpy()[rows]
    if pictures.rope_positions is not None:
        step.rope_positions[:, tokens] = pictures.rope_positions.numpy()[:, rows]
    if pictures.lookahead is not None:
        first_kind = 0 if pictures.full_layers_look_ahead else 1
        step.horizons[first_kind:, tokens] += pictures.lookahead.numpy()[rows]
        ends = step.spans[:, END]
        last_positions = np.repeat(step.positions[ends - 1], ends - step.spans[:, FIRST])
        if ((step.horizons < step.positions) | (step.horizons > last_positions)).any():
            raise IndexError("a picture's token looks outside its span")
    layers = [pictures.embeddings]
    if pictures.additions is not None:
        layers += pictures.additions.unbind()
    values = np.stack([layer.float().numpy()[rows] for layer in layers])
    return step._replace(picture_tokens=tokens, picture_values=values)
