"""The model's own odds for the chosen tokens: before bias, penalties, temperature and grammar."""

from collections.abc import Sequence

import torch

from lmworker.errors import EngineError
from lmworker.runtime.generation import Odds

_LEAST = -9999.0
"""JSON has no minus infinity."""


def odds_of(
    logits: torch.Tensor, tokens: Sequence[int | EngineError], counts: Sequence[int | None]
) -> list[Odds | None]:
    """For each row of `logits` with a count, its token's odds and that many of the likeliest."""
    odds: list[Odds | None] = [None] * len(tokens)
    wanted = [at for at, n in enumerate(counts) if n is not None and isinstance(tokens[at], int)]
    if not wanted:
        return odds
    scores = logits[wanted].float().log_softmax(1).nan_to_num_(_LEAST, neginf=_LEAST)
    most = min(max(counts[at] or 0 for at in wanted), scores.shape[1])
    chosen = torch.tensor([[tokens[at]] for at in wanted], device=scores.device)
    ids = torch.cat([chosen, scores.topk(most).indices], 1)
    for at, row, values in zip(wanted, ids.tolist(), scores.gather(1, ids).tolist(), strict=True):
        odds[at] = list(zip(row, values, strict=True))[: 1 + (counts[at] or 0)]
    return odds
