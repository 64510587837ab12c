"""`engines.sampler` again, on the device. The host waits once, for the tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lmworker.errors import EngineError
from lmworker.runtime.devices import upload
from lmworker.runtime.engines import draws, sampler
from lmworker.runtime.engines.gpu.kernels.choose import choose
from lmworker.runtime.engines.penalties import Row, adjusted


def sample(logits: Tensor, rows: Sequence[Row]) -> list[int | EngineError]:
    """A token for each row of `logits` [rows, vocabulary], or the fault of that row alone."""
    return sampler.isolating(_sample, logits, rows)


def start(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """Queue all the work on the device. A row that has no token gets -1."""
    how, device = [row.sampling for row in rows], logits.device
    scores = adjusted(logits, rows)
    settings = [(0 if sampler.is_greedy(s) else s.temperature, s.top_p, s.min_p) for s in how]
    keys = draws.keys([each.seed for each in how], [row.index_in_answer for row in rows])
    return choose(
        scores,
        upload(np.array(settings, np.float32), device),
        _least(scores, [0 if sampler.is_greedy(each) else each.top_k for each in how]),
        upload(keys.view(np.int64), device),
    )


def _sample(logits: Tensor, rows: Sequence[Row]) -> list[int | EngineError]:
    tokens = start(logits, rows).tolist()
    return [token if token >= 0 else EngineError(sampler.NO_TOKEN) for token in tokens]


def _least(scores: Tensor, top_ks: list[int]) -> Tensor:
    """Each row's lowest score under its top_k."""
    least = scores.new_full([len(scores)], -math.inf, dtype=torch.float32)
    if cut := [(at, k - 1) for at, k in enumerate(top_ks) if 0 < k < scores.shape[1]]:
        rows, ranks = upload(np.array(cut), scores.device).unbind(1)
        leaders = scores[rows].topk(max(rank for _, rank in cut) + 1).values
        least[rows] = leaders.gather(1, ranks[:, None])[:, 0].float()
    return least
