"""The CPU's `Ops`. It computes nothing: each operation notes the instructions that will."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from lmworker.runtime.adapters.targets import Target
from lmworker.runtime.adapters.weights import CHUNK
from lmworker.runtime.engines.families.adapted import unwrap
from lmworker.runtime.engines.families.ops import (
    Activation,
    Attention,
    DeltaRule,
    Experts,
    Norm,
    Rope,
    Unsupported,
)
from lmworker.runtime.engines.native import attention, delta_rule, experts, linear, lora, rope, rows
from lmworker.runtime.engines.native.linear import NOT_GATED, Matrix
from lmworker.runtime.engines.native.pool import NativePool, by_vector
from lmworker.runtime.engines.native.program import (
    CONTEXT,
    OUTPUTS,
    THREADS,
    TOKENS,
    Buffer,
    Instruction,
    Length,
)
from lmworker.runtime.engines.native.quantized.layout import input_bytes
from lmworker.runtime.engines.native.simd import Array
from lmworker.runtime.engines.native.tiles import COLUMNS, ROWS, input_dtype
from lmworker.runtime.engines.native.weights import copy_of

_NO_ROWS = np.zeros((0, 0), np.float32)
_NO_WEIGHT = np.zeros(0, np.float32)
_NO_GROUPS = np.zeros((0, 3), np.int64)


class _Columns(NamedTuple):
    rows: Buffer
    first: int
    width: int


class Recorder:
    """See `Ops` for what each method does. A method raises `Unsupported` for a size it lacks."""

    def __init__(self, pool: NativePool) -> None:
        self.instructions: list[Instruction] = []
        self.table_lengths: list[int] = []
        self.hidden_size = 0
        self.takes_additions = False
        self.takes_three_positions = False
        self._pool = pool
        self._stored = linear.numpy_dtype(pool.layout.dtype)
        self._narrow = input_dtype(self._stored)
        """The dtype of rows that only products read. All other rows are float32."""
        self._angles: dict[Rope, Buffer] = {}

    def embed(self, table: Matrix | Array, scale: float) -> Buffer:
        """The first layer's input."""
        out = self.look_up(table, scale)
        self.hidden_size = out.width
        self._note(rows.put_pictures, rows.Pictures, out, 0)
        return out

    def look_up(self, table: Matrix | Array, scale: float) -> Buffer:
        """A table's rows."""
        table, targets = unwrap(table)
        length, width = (table.outputs, table.inputs) if isinstance(table, Matrix) else table.shape
        self.table_lengths.append(length)
        out = _rows(width, np.float32)
        if isinstance(table, Matrix) and table.is_quantized:
            scratch = Buffer((THREADS, width), np.float32)
            self._note(linear.gather_quantized, linear.TiedEmbedding, out, table, scale, scratch)
        elif isinstance(table, Matrix):
            scratch = Buffer((THREADS, width), self._stored)
            self._note(linear.gather_from_panels, linear.TiedEmbedding, out, table, scale, scratch)
        else:
            self._note(rows.gather, rows.Gather, out, table, scale, False)
        for target in targets:
            operands = (out, target.number, target.inputs, float(scale), *self._lora_operands())
            self._note(lora.adapt_table, lora.AdaptTable, *operands)
        return out

    def add_pictures(self, x: Buffer, layer: int) -> Buffer:
        """DeepStack."""
        self.takes_additions = True
        self._note(rows.put_pictures, rows.Pictures, x, 1 + layer)
        return x

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        """RMSNorm."""
        out = _rows(x.width, self._narrow)
        self._note(rows.add_norm, rows.Norm, out, x, _NO_ROWS, 1.0, *_head_norm(norm))
        return out

    def add(self, x: Buffer, change: Buffer, scale: float = 1.0) -> Buffer:
        """A sum, in place."""
        x.dtype = change.dtype = np.dtype(np.float32)
        self._note(rows.add_norm, rows.Norm, _NO_ROWS, x, change, scale, *_head_norm(None))
        return x

    def add_norm(
        self, x: Buffer, change: Buffer, norm: Norm, scale: float = 1.0
    ) -> tuple[Buffer, Buffer]:
        """A sum in place, and its norm."""
        x.dtype = change.dtype = np.dtype(np.float32)
        out = _rows(x.width, self._narrow)
        self._note(rows.add_norm, rows.Norm, out, x, change, scale, *_head_norm(norm))
        return x, out

    def columns(self, x: Buffer, first: int, count: int) -> _Columns:
        """A view."""
        return _Columns(x, first, count)

    def multiply(self, x: Buffer | _Columns, gates: Buffer, activation: Activation) -> Buffer:
        """Gate some rows."""
        source, first, width = x if isinstance(x, _Columns) else (x, 0, x.width)
        out = _rows(width, self._narrow)
        has_one = gates.width == 1
        self._note(rows.multiply, rows.Multiply, out, source, first, gates, has_one, activation)
        return out

    def linear(self, x: Buffer, matrix: Matrix) -> Buffer:
        """A product."""
        return self._product(x, matrix)

    def gated(self, x: Buffer, matrix: Matrix, activation: Activation) -> Buffer:
        """An MLP's first half."""
        return self._product(x, matrix, activation)

    def attention(self, qkv: Buffer, layer: Attention) -> Buffer:
        """All the step's keys are stored before any query reads them."""
        shape = self._pool.layout.attention[layer.index]
        if shape.is_chunked or shape.sinks is not None or shape.value_width != shape.width:
            raise Unsupported("their attention has no chunks, sinks or narrower values")
        width = _checked(shape.width)
        pool = self._pool.layers[layer.index]
        group = shape.heads // shape.kv_heads
        queries = _rows(width, self._narrow, TOKENS._replace(times=shape.heads))
        query_stride = 2 * width if layer.is_gated else width
        keys_at = shape.heads * query_stride
        self._note(
            rope.rotate_and_store,
            rope.Rotate,
            queries=queries,
            pool=pool,
            qkv=qkv,
            cos_sin=self._cos_sin(layer.rope),
            group=group,
            query_stride=query_stride,
            keys_at=keys_at if shape.shares is None else 0,
            values_at=keys_at if layer.values_are_keys else keys_at + shape.kv_heads * width,
            is_windowed=bool(shape.window),
            query_norm=_head_norm(layer.query_norm),
            key_norm=_head_norm(layer.key_norm),
            value_norm=_head_norm(layer.value_norm),
            normed=Buffer((THREADS, width), np.float32),
            narrowed=Buffer((THREADS, width), self._stored),
        )
        out = _rows(shape.heads * width, self._narrow)
        self._note(
            attention.attend,
            attention.Attend,
            out=out,
            queries=queries,
            pool=pool,
            group=group,
            scale=shape.scale,
            window=shape.window or 0,
            softcap=float(shape.softcap or 0),
            qkv=qkv if layer.is_gated else _NO_ROWS,
            scores=Buffer((THREADS, ROWS, CONTEXT), np.float32),
            shares=Buffer((THREADS, ROWS, CONTEXT), self._narrow),
            mixed=Buffer((THREADS, ROWS, width), np.float32),
            sums=Buffer((THREADS, COLUMNS), np.float32),
        )
        return out

    def delta_rule(self, projected: Buffer, layer: DeltaRule) -> Buffer:
        """One kernel does it all."""
        _checked(layer.key_width)
        out = _rows(layer.value_heads * _checked(layer.value_width), self._narrow)
        self._note(
            delta_rule.recur,
            delta_rule.Recur,
            out=out,
            projected=projected,
            recent_inputs=self._pool.states[layer.state],
            states=self._pool.states[layer.state + 1],
            key_heads=layer.key_heads,
            convolution=copy_of(by_vector(layer.convolution)),
            decay_rates=copy_of(layer.decay_rates),
            decay_bias=copy_of(layer.decay_bias),
            norm_weight=copy_of(layer.norm.weight),
            epsilon=layer.norm.epsilon,
            factors=Buffer((THREADS, TOKENS, 3), np.float32),
        )
        return out

    def experts(self, x: Buffer, scores: Buffer, layer: Experts) -> Buffer:
        """Two grouped products, on rows that are sorted by expert."""
        count = scores.width
        top_k = layer.top_k
        sorted_rows = _rows(x.width, self._narrow, TOKENS._replace(times=top_k))
        groups = Buffer((count, 3), np.int64)
        places = Buffer((TOKENS, top_k), np.int64)
        weights = Buffer((TOKENS, top_k), np.float32)
        self._note(
            experts.dispatch,
            experts.Dispatch,
            sorted_rows=sorted_rows,
            groups=groups,
            places=places,
            weights=weights,
            rows=x,
            scores=scores,
            renormalizes=layer.renormalizes,
            scales=copy_of(torch.ones(count) if layer.scales is None else layer.scales),
            chosen=Buffer((TOKENS, top_k), np.int64),
            cursors=Buffer((count,), np.int64),
        )
        gated = self._product(sorted_rows, layer.gate_up, layer.activation, groups)
        outputs = self._product(gated, layer.down, groups=groups)
        out = _rows(x.width, np.float32)
        self._note(experts.combine, experts.Combine, out, outputs, places, weights)
        return out

    def head(self, x: Buffer, matrix: Matrix, softcap: float | None = None) -> Buffer:
        """The logits."""
        wanted = _rows(x.width, self._narrow, OUTPUTS)
        self._note(rows.gather, rows.Gather, wanted, x, 1.0, True)
        return self._product(wanted, matrix, softcap=softcap or 0)

    def _product(
        self,
        x: Buffer,
        matrix: Matrix,
        activation: int = NOT_GATED,
        groups: Buffer | Array = _NO_GROUPS,
        softcap: float = 0,
    ) -> Buffer:
        matrix, targets = unwrap(matrix)
        length, width = x.shape
        assert isinstance(length, Length)
        changes = self._changes(x, matrix, targets, activation) if targets else _NO_ROWS
        assert isinstance(width, int)
        assert width == matrix.inputs
        if activation in (NOT_GATED, linear.PLAIN_GELU):
            padded = matrix.outputs + -matrix.outputs % COLUMNS
            dtype = np.float32 if activation == NOT_GATED else self._narrow
            out = Buffer((length, padded), dtype, matrix.outputs)
        else:
            out = Buffer((length, matrix.outputs // 2), self._narrow, matrix.outputs // 2)
        rows_per_token = 0 if length == OUTPUTS else length.times
        if matrix.is_quantized:
            codes = Buffer((length, input_bytes(width)), np.uint8)
            scratch = Buffer((THREADS, width), np.float32)
            operands = (codes, x, matrix, rows_per_token, groups, scratch)
            self._note(linear.quantize_inputs, linear.QuantizeInputs, *operands)
            x = codes
        self._note(
            linear.project,
            linear.Product,
            out=out,
            inputs=x,
            matrix=matrix,
            tiles=Buffer((THREADS, length, COLUMNS), np.float32),
            rows_per_token=rows_per_token,
            groups=groups,
            activation=activation,
            softcap=float(softcap),
            changes=changes,
        )
        return out

    def _changes(
        self, x: Buffer, matrix: Matrix, targets: tuple[Target, ...], activation: int
    ) -> Buffer:
        """What adapters add to a product."""
        length, width = x.shape
        starts = itertools.accumulate((target.outputs for target in targets), initial=0)
        columns = list(starts) if activation == NOT_GATED else [0, matrix.outputs // 2]
        table = [
            (t.number, at, t.inputs, t.outputs) for t, at in zip(targets, columns, strict=False)
        ]
        padded = matrix.outputs + -matrix.outputs % COLUMNS + CHUNK
        out = Buffer((length, padded), np.float32)
        like_weights, low = self._lora_operands()
        self._note(
            lora.adapt,
            lora.Adapt,
            out=out,
            inputs=x,
            targets=np.array(table, np.int64),
            is_head=length == OUTPUTS,
            like_weights=like_weights,
            widened=Buffer((THREADS, 2, width), np.float32),
            low=low,
        )
        return out

    def _lora_operands(self) -> tuple[Array, Buffer]:
        return np.zeros(0, self._stored), Buffer((THREADS, 2 * CHUNK), np.float32)

    def _cos_sin(self, given: Rope) -> Buffer:
        if given not in self._angles:
            half = len(given.frequencies)
            cos_sin = _rows(2 * half, np.float32)
            axes = np.zeros(half, np.int64) if given.axes is None else given.axes.numpy()
            self.takes_three_positions = given.axes is not None
            frequencies = copy_of(given.frequencies)
            self._note(rope.find_angles, rope.Angles, cos_sin, frequencies, axes, given.amplitude)
            self._angles[given] = cos_sin
        return self._angles[given]

    def _note(self, kernel: Any, operands: Any, *args: Any, **kwargs: Any) -> None:
        """`operands` is the kernel's NamedTuple. A `Buffer` stands for any of its arrays."""
        self.instructions.append(Instruction(kernel, operands(*args, **kwargs)))


def _rows(width: int, dtype: Any, length: Length = TOKENS) -> Buffer:
    return Buffer((length, _checked(width)), dtype, width)


def _checked(width: int) -> int:
    if width % COLUMNS:
        raise Unsupported(f"they need widths that are multiples of {COLUMNS}, and one is {width}")
    return width


def _head_norm(norm: Norm | None) -> rope.HeadNorm:
    if norm is None:
        return rope.HeadNorm(_NO_WEIGHT, 0.0)
    _checked(len(norm.weight))
    return rope.HeadNorm(copy_of(norm.weight), float(norm.epsilon))
