"""A family's recorded program as a `Runner`."""

import functools
from typing import Any

import torch
from torch import Tensor

from lmworker.runtime.adapters.targets import Targets
from lmworker.runtime.engines.batched.layout import CacheLayout, PoolSize
from lmworker.runtime.engines.batched.runner import PictureRows
from lmworker.runtime.engines.batched.sequence import Span
from lmworker.runtime.engines.families.ops import Unsupported
from lmworker.runtime.engines.families.registry import load_family
from lmworker.runtime.engines.native.pool import NativePool
from lmworker.runtime.engines.native.program import Capacity, Program
from lmworker.runtime.engines.native.quantized.layout import BITS, VERSION
from lmworker.runtime.engines.native.recorder import Recorder
from lmworker.runtime.engines.native.saved_weights import SavedWeights
from lmworker.runtime.engines.native.step import Step, step_of
from lmworker.runtime.engines.native.tiles import COLUMNS, FEATURES
from lmworker.runtime.engines.native.weights import NativeLoader


class NativeRunner:
    """Holds its own copy of the weights, so the model can be dropped."""

    cache_identity = "NativeRunner"

    def __init__(
        self,
        model: Any,
        layout: CacheLayout,
        quantization: str | None = None,
        saved: SavedWeights | None = None,
        targets: Targets | None = None,
    ) -> None:
        """Raises `Unsupported` if the kernels cannot run the model, which is on the CPU.

        `quantization` is None, "int8" or "int4". With `targets`, it takes adapters.
        """
        if not {"+avx2", "+fma"} <= FEATURES:
            raise Unsupported("they need an x86-64 processor with AVX2")
        if model.dtype not in (torch.bfloat16, torch.float32):
            raise Unsupported("they need bfloat16 or float32")
        bits = BITS[quantization] if quantization else None
        if bits:
            self.cache_identity = f"NativeRunner, quantized in format {VERSION}"
        self.layout = layout
        self._takes_adapters = targets is not None
        self._pool = NativePool(layout)
        self._recorder = Recorder(self._pool)
        new_loader = functools.partial(NativeLoader, model, bits)
        loader = saved.loader(new_loader) if saved else new_loader()
        self._logits = load_family(model, loader, targets).forward(self._recorder)
        capacity = Capacity(torch.get_num_threads(), tokens=64, outputs=16, context=1024)
        self.program = Program(self._recorder.instructions, capacity)
        self.allocate(PoolSize(1))

    def allocate(self, size: PoolSize) -> None:
        """Replace the pools."""
        self.program.unlink()
        self._pool.allocate(size)

    def run(self, spans: list[Span], pictures: PictureRows | None = None) -> Tensor:
        """One forward pass. The logits hold until the next."""
        if pictures is not None:
            self._check(pictures)
        vocab_size = min(self._recorder.table_lengths)
        is_recurrent = bool(self.layout.states)
        size = self._pool.size
        step = step_of(spans, pictures, size, vocab_size, is_recurrent, self._takes_adapters)
        self._make_room(step, max(span.end for span in spans))
        self.program.run(step)
        return torch.from_numpy(self._logits.array[: len(step.wanted), : self._logits.width])

    def read(self, pages: list[int], window_pages: list[int]) -> Tensor:
        """Some pages' keys and values."""
        return self._pool.read(pages, window_pages)

    def write(self, pages: list[int], window_pages: list[int], kv: Tensor) -> None:
        """Fill some pages."""
        self._pool.write(pages, window_pages, kv)

    def read_state(self, slot: int) -> Tensor:
        """A slot's state."""
        return self._pool.read_state(slot)

    def write_state(self, slot: int, state: Tensor) -> None:
        """Fill a slot."""
        self._pool.write_state(slot, state)

    def _check(self, pictures: PictureRows) -> None:
        recorder = self._recorder
        if pictures.embeddings.shape[1] != recorder.hidden_size:
            raise IndexError("a picture's embeddings do not have the model's width")
        if pictures.additions is not None and not recorder.takes_additions:
            raise ValueError("this model's layers take no additions from pictures")
        if pictures.rope_positions is not None and not recorder.takes_three_positions:
            raise ValueError("this model's RoPE takes one position for a token, not three")

    def _make_room(self, step: Step, context: int) -> None:
        """Grow the buffers if need be, by powers of two so that it is seldom."""
        capacity = self.program.capacity
        # Scores are written for whole pairs of pages.
        needed = (len(step.ids), len(step.wanted), context + 2 * COLUMNS)
        sizes = [
            old if new <= old else 1 << (new - 1).bit_length()
            for old, new in zip(capacity[1:], needed, strict=True)
        ]
        grown = Capacity(capacity.threads, *sizes)
        if grown != capacity:
            self.program.resize(grown)
