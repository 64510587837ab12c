"""The Triton path as a `Runner`."""

import bisect
import functools
from collections.abc import Sequence as Sizes

import torch
from torch import Tensor

from lmworker.runtime.devices import staged
from lmworker.runtime.engines.batched.attention import Pool
from lmworker.runtime.engines.batched.pages import pages_for
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.engines.batched.stock import StockRunner
from lmworker.runtime.engines.gpu import graphs
from lmworker.runtime.engines.gpu.batch import Batch, Packer, bucket_shape
from lmworker.runtime.engines.gpu.forward import Forward
from lmworker.runtime.engines.gpu.step import TritonStep

_STATIC_PAGES = 2**20
"""How many pages the spans of a recorded step may have between them."""


class TritonRunner:
    """A step that fits one of the `buckets` is padded to it, and replayed from a graph."""

    def __init__(self, plain: StockRunner, forward: Forward, buckets: Sizes[int] = ()) -> None:
        """It has no pool until `allocate`."""
        self.bytes_per_token, self._device = plain.bytes_per_token, plain.device
        self._group = max(kind.heads // kind.kv_heads for kind in plain.kinds)
        self._vocab_size, self._forward, self.buckets = plain.vocab_size, forward, buckets
        size = sum(bucket_shape(buckets[-1] + 4).sizes) + _STATIC_PAGES if buckets else 0
        self._static = torch.zeros(size, dtype=torch.int32, device=self._device)
        self._graphs: list[graphs.Step] = []

    @torch.inference_mode()
    def allocate(self, pages: int) -> None:
        """Replace the pool, and the graphs, which hold its addresses."""
        self._graphs, self._pool = [], Pool(pages + 1)
        self._packer = Packer(self._group, self._vocab_size, pages)
        sequence = Sequence([0])
        sequence.pages = [0]
        spans = [Span(sequence, 0, [0], 1)]
        self.run_unrecorded(spans)  # this shapes every layer of the pool
        if not self.buckets:
            return
        recorder, recorded = graphs.Recorder(), []
        for bucket in reversed(self.buckets):  # the smaller reuse the memory of the larger
            self._send(spans, bucket)
            batch = bucket_shape(bucket).view(self._static)
            step = functools.partial(_logits, self._forward, batch, self._pool)
            recorded.append(recorder.record(step))
        self._graphs = recorded[::-1]

    @torch.inference_mode()
    def run(self, spans: list[Span], inlaid: Tensor | None = None) -> Tensor:
        """Start one forward pass, and return without waiting for it."""
        if inlaid is not None:
            return self.run_unrecorded(spans, inlaid)
        place = bisect.bisect_left(self.buckets, sum(len(span.ids) for span in spans))
        if place >= len(self._graphs) or sum(pages_for(span.end) for span in spans) > _STATIC_PAGES:
            return self.run_unrecorded(spans)
        self._send(spans, self.buckets[place])
        return self._graphs[place]()[: sum(span.outputs for span in spans)]

    @torch.inference_mode()
    def run_unrecorded(self, spans: list[Span], inlaid: Tensor | None = None) -> Tensor:
        """The same, with no padding and a launch for each kernel."""
        shape, packed = self._packer.pack(spans, inlaid=0 if inlaid is None else len(inlaid))
        buffer = staged(packed, self._device).to(self._device, non_blocking=True)
        logits = self._forward(TritonStep(shape.view(buffer), self._pool, inlaid))
        return logits[: sum(span.outputs for span in spans)]

    def read(self, pages: list[int]) -> Tensor:
        """Some pages' keys and values."""
        return self._pool.read(pages)

    def write(self, pages: list[int], rows: Tensor) -> None:
        """Fill some pages, in place, as the graphs hold their addresses."""
        self._pool.write(pages, rows)

    def _send(self, spans: list[Span], bucket: int) -> None:
        _, packed = self._packer.pack(spans, bucket)
        self._static[: len(packed)].copy_(staged(packed, self._device), non_blocking=True)


def _logits(forward: Forward, batch: Batch, pool: Pool) -> Tensor:
    return forward(TritonStep(batch, pool))
