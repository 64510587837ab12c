"""Logits to tokens, for a batch in which every row has its own settings."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lmworker.errors import EngineError
from lmworker.plan import Plan, Sampling
from lmworker.runtime.engines import draws

log = logging.getLogger(__name__)
_COLDEST = 1e-6
NO_TOKEN = "no token can be chosen: the logits are not finite (try a wider dtype) or all banned"


class Row(NamedTuple):
    """A token to choose."""

    sampling: Sampling
    history: NDArray[np.int64]
    """Every id before it, the prompt's included."""
    prompt_length: int


Sampler = Callable[[torch.Tensor, Sequence[Row]], list[int | EngineError]]
"""`sample`, or a faster function that draws the same tokens."""


def rows_for(plan: Plan, ids: Sequence[int], guesses: Sequence[int]) -> list[Row]:
    """The token after `ids`, and the one after each guess."""
    history = np.concatenate([ids, guesses]) if guesses else np.array(ids)
    ends = range(len(ids), len(history) + 1)
    return [Row(plan.sampling, history[:end], len(plan.prompt_ids)) for end in ends]


def sample(logits: torch.Tensor, rows: Sequence[Row]) -> list[int | EngineError]:
    """A token for each row of `logits` [rows, vocabulary], or the fault of that row alone."""
    try:
        return _sample(logits, rows)
    except Exception as error:
        if len(rows) > 1:
            return [sample(logits[at : at + 1], [row])[0] for at, row in enumerate(rows)]
        return [failure(error)]


def failure(error: Exception) -> EngineError:
    """What a job ends with if its own sampling raises."""
    log.error("Sampling failed", exc_info=error)
    return EngineError(f"sampling failed: {error}")


def _sample(logits: torch.Tensor, rows: Sequence[Row]) -> list[int | EngineError]:
    scores = logits.to(torch.float32, copy=any(is_adjusted(row.sampling) for row in rows))
    for at, row in enumerate(rows):
        if is_adjusted(row.sampling):
            adjust(values := scores[at].cpu().numpy(), row)
            if not scores.is_cpu:
                scores[at] = torch.from_numpy(values)
    best, tokens = _best(scores)
    sound: list[bool] = best.isfinite().tolist()
    drawn = [at for at, row in enumerate(rows) if sound[at] and not is_greedy(row.sampling)]
    if len(drawn) == len(rows):
        tokens = _draw(scores - best[:, None], rows)
    elif drawn:
        tokens[drawn] = _draw(scores[drawn].sub_(best[drawn, None]), [rows[at] for at in drawn])
    return [
        token if is_sound else EngineError(NO_TOKEN)
        for token, is_sound in zip(tokens.tolist(), sound, strict=True)
    ]


def _best(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's largest score and its place. A NaN counts as the largest."""
    # On the CPU, NumPy's argmax is vectorised and torch's is not.
    tokens = torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)
    return scores.gather(1, tokens[:, None])[:, 0], tokens


def is_greedy(sampling: Sampling) -> bool:
    """Whether the likeliest token always wins."""
    return sampling.temperature < _COLDEST or sampling.top_k == 1


def is_adjusted(sampling: Sampling) -> bool:
    """Whether `adjust` has anything to do."""
    return sampling.repetition_penalty != 1 or bool(
        sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.no_repeat_ngram_size
        or sampling.logit_bias
    )


def adjust(values: NDArray[np.float32], row: Row) -> None:
    """Apply one row's bias and penalties in place, touching only the ids that they name."""
    sampling, history = row.sampling, row.history
    if bias := sampling.logit_bias:
        values[np.fromiter(bias, np.int64)] += np.fromiter(bias.values(), np.float32)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = values[history]
        values[history] = np.where(seen > 0, seen / penalty, seen * penalty)
    answer = history[row.prompt_length :]
    if sampling.presence_penalty:
        values[answer] -= sampling.presence_penalty  # a repeated index is written once
    if sampling.frequency_penalty:
        np.subtract.at(values, answer, np.float32(sampling.frequency_penalty))
    if 0 < (size := sampling.no_repeat_ngram_size) <= len(history):
        runs = sliding_window_view(history, size)
        repeats = (runs[:, :-1] == history[len(history) - size + 1 :]).all(1)
        values[runs[repeats, -1]] = -np.inf


def _draw(gaps: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
    """Draw from `gaps`, each score less its row's best, under top_k, top_p and min_p in turn.

    top_p needs no sort. A token is in the nucleus if the likelier ones weigh less than top_p
    together. A draw that is not is repeated among those likelier ones, which hold the whole
    nucleus, so the result is exact.
    """
    settings = [(row.sampling.temperature, row.sampling.top_p, row.sampling.min_p) for row in rows]
    temperature, top_p, min_p = gaps.new_tensor(settings).unbind(1)
    weights = gaps.div_(temperature[:, None]).exp_()  # the likeliest weighs 1
    for at, row in enumerate(rows):
        if 0 < row.sampling.top_k < weights.shape[1]:
            last = weights[at].topk(row.sampling.top_k, sorted=False).values.min()
            weights[at].masked_fill_(weights[at] < last, 0)
    keys = draws.keys(
        [row.sampling.seed for row in rows], [len(row.history) - row.prompt_length for row in rows]
    )
    tokens = draws.draw(weights, keys, 0)
    if all(row.sampling.top_p == 1 and not row.sampling.min_p for row in rows):
        return tokens

    nucleus = torch.where(top_p < 1, top_p * weights.sum(1), torch.inf)
    open_rows = torch.arange(len(rows), device=gaps.device)
    attempt = 0
    while True:
        weight = weights.gather(1, tokens[open_rows, None])
        for row_weights, floor in zip(weights, weight[:, 0].tolist(), strict=True):
            torch.threshold_(row_weights, floor, 0)
        likelier = weights.sum(1)
        outside = (likelier >= nucleus[open_rows]) | (weight[:, 0] < min_p[open_rows])
        outside &= likelier > 0
        if not outside.any():
            return tokens
        attempt += 1
        weights, open_rows = weights[outside], open_rows[outside]
        tokens[open_rows] = draws.draw(weights, keys[open_rows.tolist()], attempt)
