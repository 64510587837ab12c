"""BERT and RoBERTa on the CPU's kernels."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmworker.runtime.encoders.batch import Batch
from lmworker.runtime.encoders.stock import first_position
from lmworker.runtime.engines.batched.layout import AttentionLayer, CacheLayout, PoolSize
from lmworker.runtime.engines.batched.pages import PAGE
from lmworker.runtime.engines.families.ops import Attention, Rope, Unsupported
from lmworker.runtime.engines.native import linear, rows
from lmworker.runtime.engines.native.build import operation
from lmworker.runtime.engines.native.linear import Matrix
from lmworker.runtime.engines.native.pool import NativePool
from lmworker.runtime.engines.native.program import TOKENS, Buffer, Capacity, Program
from lmworker.runtime.engines.native.quantized.layout import BITS
from lmworker.runtime.engines.native.recorder import Recorder
from lmworker.runtime.engines.native.simd import LANES, Array, load, splat, store, total
from lmworker.runtime.engines.native.step import Step
from lmworker.runtime.engines.native.thread_pool import Thread
from lmworker.runtime.engines.native.tiles import COLUMNS, FEATURES
from lmworker.runtime.engines.native.weights import copy_of

_NO_ROTATION = Rope(torch.zeros(0), 1.0, None)


class LayerNorm(NamedTuple):
    """rows = norm(rows + change) * weight + bias, and `out` is a copy of that for the products."""

    out: Array
    rows: Array
    change: Array
    weight: Array
    bias: Array
    epsilon: float


@operation
def layer_norm(thread: Thread, step: Step, op: LayerNorm) -> None:
    """Add and norm in place."""
    width = len(op.weight)
    while rows.take_rows(thread, len(step.ids)):
        for token in rows.taken_rows(thread, len(step.ids)):
            row = op.rows[token]
            sums = splat(0.0)
            for at in range(0, width, LANES):
                value = load(row, at) + load(op.change[token], at)
                store(row, at, value)
                sums = sums + value
            mean = splat(total(sums) / width)
            squares = splat(0.0)
            for at in range(0, width, LANES):
                squares = squares + (load(row, at) - mean) * (load(row, at) - mean)
            scale = splat(1 / math.sqrt(total(squares) / width + op.epsilon))
            for at in range(0, width, LANES):
                value = (load(row, at) - mean) * scale * load(op.weight, at) + load(op.bias, at)
                store(row, at, value)
                store(op.out[token], at, value)


class Embed(NamedTuple):
    """out = words[id] + places[position], and of_type = types[type]"""

    out: Array
    of_type: Array
    words: Array
    places: Array
    types: Array


@operation
def embed(thread: Thread, step: Step, op: Embed) -> None:
    """An encoder has no RoPE, so the step's `rope_positions` hold the tokens' types."""
    while rows.take_rows(thread, len(step.ids)):
        for token in rows.taken_rows(thread, len(step.ids)):
            word = op.words[step.ids[token]]
            place = op.places[step.positions[token]]
            kind = op.types[step.rope_positions[0, token]]
            for at in range(0, len(word), LANES):
                store(op.out[token], at, load(word, at) + load(place, at))
                store(op.of_type[token], at, load(kind, at))


class _EncoderRecorder(Recorder):
    """Every layer uses the one pool, since nothing is kept after a layer has attended."""

    def __init__(self, pool: NativePool, bits: int | None) -> None:
        super().__init__(pool)
        self._bits = bits

    def record(self, body: Any) -> Buffer:
        """The whole transformer. It returns the last hidden state."""
        tables = body.embeddings
        width = body.config.hidden_size
        hidden, of_type = (Buffer((TOKENS, width), np.float32, width) for _ in range(2))
        words = copy_of(tables.word_embeddings.weight)
        places = copy_of(tables.position_embeddings.weight[first_position(body) :])
        types = copy_of(tables.token_type_embeddings.weight)
        self.table_lengths += map(len, (words, places, types))
        self._note(embed, Embed, hidden, of_type, words, places, types)
        normed = self._add_and_norm(hidden, of_type, tables.LayerNorm)
        for layer in body.encoder.layer:
            heads, merge = layer.attention.self, layer.attention.output
            qkv = self.linear(normed, self._matrix(heads.query, heads.key, heads.value))
            attended = self.attention(qkv, Attention(0, _NO_ROTATION))
            change = self.linear(attended, self._matrix(merge.dense))
            normed = self._add_and_norm(hidden, change, merge.LayerNorm)
            inner = self._product(normed, self._matrix(layer.intermediate.dense), linear.PLAIN_GELU)
            change = self.linear(inner, self._matrix(layer.output.dense))
            normed = self._add_and_norm(hidden, change, layer.output.LayerNorm)
        return hidden

    def _add_and_norm(self, hidden: Buffer, change: Buffer, norm: Any) -> Buffer:
        out = Buffer((TOKENS, hidden.width), self._narrow, hidden.width)
        weights = (copy_of(norm.weight), copy_of(norm.bias))
        self._note(layer_norm, LayerNorm, out, hidden, change, *weights, float(norm.eps))
        return out

    def _matrix(self, *layers: Any) -> Matrix:
        dtype = self._pool.layout.dtype
        weight = torch.cat([layer.weight for layer in layers])
        matrix = linear.new_matrix(1, len(weight), weight.shape[1], dtype, self._bits)
        linear.pack(matrix, 0, weight.to(dtype), torch.cat([layer.bias for layer in layers]))
        return matrix


class NativeEncoder:
    """A `Runner` with its own copy of the weights, from a model in float32."""

    def __init__(self, body: Any, dtype: torch.dtype, quantization: str | None) -> None:
        """Raises `Unsupported` if the kernels cannot run the model."""
        config = body.config
        if not {"+avx2", "+fma"} <= FEATURES:
            raise Unsupported("they need an x86-64 processor with AVX2")
        if config.hidden_act != "gelu" or config.is_decoder:
            raise Unsupported("they need an encoder with the activation gelu")
        if config.intermediate_size % COLUMNS:
            raise Unsupported(f"they need widths that are multiples of {COLUMNS}")
        heads = config.num_attention_heads
        width = config.hidden_size // heads
        attention = AttentionLayer(heads, heads, width, width, width**-0.5)
        self._pool = NativePool(CacheLayout(dtype, (attention,)))
        self._pool.allocate(PoolSize(1))
        recorder = _EncoderRecorder(self._pool, BITS[quantization] if quantization else None)
        self._hidden = recorder.record(body)
        self._table_lengths = recorder.table_lengths
        capacity = Capacity(torch.get_num_threads(), tokens=512, outputs=1, context=1024)
        self._program = Program(recorder.instructions, capacity)

    def __call__(self, batch: Batch) -> Tensor:
        """One forward pass. The result holds until the next."""
        indices = (batch.ids, batch.positions, batch.type_ids)
        for index, length in zip(indices, self._table_lengths, strict=True):
            if index.min() < 0 or index.max() >= length:  # the kernels check nothing
                raise IndexError("a token's id, position or type is outside the model's table")
        step = _step_of(batch)
        self._make_room(len(batch.ids), step.pages.shape[1], int(batch.lengths.max()))
        self._program.run(step)
        return torch.from_numpy(self._hidden.array[: len(batch.ids)])

    def _make_room(self, tokens: int, pages: int, longest: int) -> None:
        if pages > self._pool.size.pages:
            self._program.unlink()
            self._pool.allocate(PoolSize(2 * pages))
        capacity = self._program.capacity
        context = longest + 2 * COLUMNS  # scores are written for whole pairs of pages
        if tokens > capacity.tokens or context > capacity.context:
            tokens = max(capacity.tokens, 1 << (tokens - 1).bit_length())
            context = max(capacity.context, 1 << (context - 1).bit_length())
            self._program.resize(capacity._replace(tokens=tokens, context=context))


def _step_of(batch: Batch) -> Step:
    """Each text has pages of its own, and each of its tokens sees as far as its last."""
    page_counts = -(-batch.lengths // PAGE)
    page_ends = np.cumsum(page_counts)
    no_states = np.zeros_like(batch.starts)
    return Step(
        ids=batch.ids,
        positions=batch.positions,
        rope_positions=batch.type_ids[None],
        horizons=np.repeat(batch.lengths - 1, batch.lengths)[None],
        tables=np.repeat(page_ends - page_counts, batch.lengths),
        pages=np.arange(page_ends[-1])[None],
        spans=np.stack([batch.starts, batch.ends, no_states, no_states], 1),
        wanted=np.zeros(0, np.int64),
        picture_tokens=np.zeros(0, np.int64),
        picture_values=np.zeros((0, 0, 0), np.float32),
    )
