"""The Triton path as a `Runner`."""

import bisect
import functools
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Sizes
from contextlib import contextmanager

import torch
from torch import Tensor

from lmworker.runtime.devices import staged
from lmworker.runtime.engines.batched.layout import PoolSize
from lmworker.runtime.engines.batched.pool import HasPool, Pool
from lmworker.runtime.engines.batched.runner import PictureRows
from lmworker.runtime.engines.batched.sequence import Sequence, Span
from lmworker.runtime.engines.gpu import graphs
from lmworker.runtime.engines.gpu.inputs import LONGEST_NARROW, Packer, Shape, TritonBatch
from lmworker.runtime.engines.gpu.step import TritonStep
from lmworker.runtime.engines.speculation.speculator import MAX_DRAFT_TOKENS
from lmworker.runtime.engines.stock.runner import StockRunner
from lmworker.settings.worker import MOST_JOBS

Forward = Callable[[TritonStep, PictureRows | None], Tensor]
"""From a step to the logits of its wanted rows."""


class TritonRunner(HasPool):
    """A step that fits one of the `buckets` is padded to it, and replayed from a graph.

    A bucket has a second graph for steps with a long span, which also runs the prompts' kernels.
    """

    cache_identity = "TritonRunner"

    def __init__(
        self,
        plain: StockRunner,
        forward: Forward,
        buckets: Sizes[int] = (),
        records_decoding_only: bool = False,
    ) -> None:
        """It has no pool until `allocate`.

        A stock recurrent mixer launches other kernels for each length of span. It needs
        `records_decoding_only`, with which a graph serves only spans of one token.
        """
        model = plain.hooked.model
        self.layout = plain.layout
        self.buckets = buckets
        self.takes_adapters = False
        """This counts from the next `allocate`. It puts a kernel for each matrix in the graphs."""
        self.records_decoding_only = records_decoding_only
        self._device = model.device
        self._vocab_size = model.get_input_embeddings().num_embeddings
        self._forward = forward
        self._sampled = self._integers(MOST_JOBS * (1 + MAX_DRAFT_TOKENS))
        self._graphs: dict[Shape, graphs.Step] = {}

    @torch.inference_mode()
    def allocate(self, size: PoolSize) -> None:
        """Replace the pool, and the graphs, which hold its addresses."""
        self._graphs = {}
        # Padding has a page of each kind.
        window_pages = size.window_pages + 1 if size.window_pages else 0
        padded = PoolSize(size.pages + 1, window_pages, size.states)
        self.pool = Pool(self.layout, padded, self._device)
        self._packer = Packer(
            self.layout, self._vocab_size, size, self._device, self.takes_adapters
        )
        if self.buckets:
            self._record()

    @torch.inference_mode()
    def run(self, spans: list[Span], pictures: PictureRows | None = None) -> Tensor:
        """Start one forward pass, and return without waiting for it."""
        lengths = [len(span.ids) for span in spans]
        longest = max(lengths)
        index = bisect.bisect_left(self.buckets, sum(lengths))
        has_graph = index < len(self.buckets) and not (self.records_decoding_only and longest > 1)
        if pictures is not None or not has_graph:
            return self.run_unrecorded(spans, pictures)
        shape = self._packer.bucket(self.buckets[index], longest > LONGEST_NARROW)
        with self._forgetting_pages_on_failure():
            self._send(spans, shape)
            logits = self._graphs[shape]()
        return logits[: sum([span.outputs for span in spans])]

    @torch.inference_mode()
    def run_unrecorded(self, spans: list[Span], pictures: PictureRows | None = None) -> Tensor:
        """The same, with no padding and a launch for each kernel."""
        picture_rows = 0 if pictures is None else len(pictures.embeddings)
        with self._forgetting_pages_on_failure():
            shape, packed = self._packer.pack(spans, picture_rows=picture_rows)
            buffer = staged(packed, self._device).to(self._device, non_blocking=True)
            batch = self._packer.view(shape, buffer)
            logits = _logits(self._forward, batch, self._sampled, self.pool, pictures)
        return logits[: sum(span.outputs for span in spans)]

    @torch.inference_mode()
    def feed(self, tokens: Tensor) -> None:
        """Keep a step's tokens on the device, for the next spans' `source`."""
        self._sampled[: len(tokens)] = tokens

    def _record(self) -> None:
        """The pool is new, and the warm-up's sequence goes from the empty state to the spare."""
        sequence = Sequence([0])
        sequence.pages = [0]
        sequence.window_pages = [0]
        shapes = []
        for tokens in reversed(self.buckets):  # the smaller reuse the memory of the larger
            if tokens > LONGEST_NARROW and not self.records_decoding_only:
                shapes.append(self._packer.bucket(tokens, has_wide=True))
            shapes.append(self._packer.bucket(tokens, has_wide=False))
        self._static = self._integers(self._packer.length(shapes[0]))
        recorder = graphs.Recorder()
        for shape in shapes:
            self._send([Span(sequence, 0, [0], 1)], shape)
            batch = self._packer.view(shape, self._static)
            step = functools.partial(_logits, self._forward, batch, self._sampled, self.pool)
            self._graphs[shape] = recorder.record(step)

    @contextmanager
    def _forgetting_pages_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._packer.lists.clear()
            raise

    def _send(self, spans: list[Span], shape: Shape) -> None:
        _, packed = self._packer.pack(spans, shape)
        self._static[: len(packed)].copy_(staged(packed, self._device), non_blocking=True)

    def _integers(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._device)


def _logits(
    forward: Forward,
    batch: TritonBatch,
    sampled: Tensor,
    pool: Pool,
    pictures: PictureRows | None = None,
) -> Tensor:
    batch.prepare(sampled)
    return forward(TritonStep(batch, pool, pictures), pictures)
