"""What the probe's short prompts cannot show: long contexts, wide blocks and every graph."""

import itertools
from typing import Any

import torch
from torch import Tensor

from lmworker.runtime.adapters.targets import Target
from lmworker.runtime.adapters.weights import Factors, Lora
from lmworker.runtime.engines.batched.layout import AttentionLayer, CacheLayout, PoolSize
from lmworker.runtime.engines.batched.pages import PAGE, pages_for
from lmworker.runtime.engines.batched.pool import Pool
from lmworker.runtime.engines.batched.probe import compare
from lmworker.runtime.engines.batched.runner import PictureRows, Runner
from lmworker.runtime.engines.batched.sequence import FIRST_STATE, SPARE_STATE, Sequence, Span
from lmworker.runtime.engines.gpu.experts import grouped_forward
from lmworker.runtime.engines.gpu.inputs import LONGEST_NARROW, Packer
from lmworker.runtime.engines.gpu.kernels import lora
from lmworker.runtime.engines.gpu.kernels.experts import FEW_ROWS
from lmworker.runtime.engines.gpu.runner import TritonRunner
from lmworker.runtime.engines.gpu.step import TritonStep
from lmworker.runtime.engines.stock.attention import PackedStep

_RAGGED = [(0, 1), (290, 1), (150, 37), (14, 3)]
_SHORT_WINDOW = 160
"""It stands for any wider one, so that those spans cross a window's start and a chunk's end."""
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def check_attention(layout: CacheLayout, device: torch.device) -> None:
    """Raise if the kernels differ from torch's attention, in any kind of layer that a model has."""
    kinds = {}
    for layer in layout.attention:
        window = layer.window and min(layer.window, _SHORT_WINDOW)
        alone = layer._replace(window=window, shares=None)
        kinds[alone._replace(sinks=None), layer.sinks is None] = alone
    if kinds:
        error = attention_error(list(kinds.values()), layout.dtype, device, _RAGGED)
        _require_small(error, layout.dtype, "torch's attention")


@torch.inference_mode()
def attention_error(
    layers: list[AttentionLayer],
    dtype: torch.dtype,
    device: torch.device,
    ranges: list[tuple[int, int]],
) -> float:
    """The worst head's relative error on random tensors, for spans of (start, tokens).

    Each span is one picture, whose tokens see each other both ways in windowed layers.
    """
    random = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device, dtype)

    layout = CacheLayout(dtype, tuple(layers))
    spans, size = _scattered_spans(ranges, layout.window, random)
    pool = Pool(layout, size, device)
    for part in itertools.chain.from_iterable(pool.layers):
        part.copy_(draw(*part.shape))
        part[:PAGE] = torch.nan  # the page that a freed entry names
    lookahead = torch.cat([torch.arange(count).flip(0) for _, count in ranges])
    pictures = PictureRows(lookahead, lookahead, lookahead=lookahead)
    tokens = len(lookahead)

    packer = Packer(layout, 1, size, device)
    shape, packed = packer.pack(spans, picture_rows=tokens)
    batch = packer.view(shape, packed.to(device))
    batch.prepare(batch.ids)  # no span has a source, so any tokens will do
    order = batch.wanted.argsort()
    step = TritonStep(batch, pool, pictures)
    plain = PackedStep(spans, pool, pictures)
    errors = []
    for index, layer in enumerate(layers):
        # Sharp queries make a single wrong key show, whatever the layer's scale.
        query = draw(tokens, layer.heads, layer.width) * (3 / layer.scale / layer.width**0.5)
        key = draw(tokens, layer.kv_heads, layer.width)
        value = draw(tokens, layer.kv_heads, layer.value_width)
        found = step.attend(index, query[order], key[order], value[order])[batch.wanted]
        errors.append(_errors(found, plain.attend(index, query, key, value)).max())
    return float(torch.stack(errors).max())


@torch.inference_mode()
def check_experts(modules: list[Any]) -> None:
    """Raise if the grouped kernel differs from a module's own code, with few tokens or many."""
    random = torch.Generator().manual_seed(0)
    for module in {each.down_proj.shape: each for each in modules}.values():
        down = module.down_proj
        hidden = down.shape[2 if module.is_transposed else 1]
        for tokens in (3, FEW_ROWS * len(down) // 2 + 1):
            x = torch.randn(tokens, hidden, generator=random).to(down)
            weights, chosen = torch.rand(tokens, len(down), generator=random).topk(
                min(2, len(down))
            )
            given = (x, chosen.to(down.device), weights.to(down))
            error = float(_errors(grouped_forward(module, *given), module(*given)).max())
            _require_small(error, down.dtype, "transformers' experts")


@torch.inference_mode()
def check_adapters(dtype: torch.dtype, device: torch.device) -> None:
    """Raise if the adapters' kernel differs from torch's products, at ragged sizes."""
    random = torch.Generator().manual_seed(0)
    targets = [Target(1, 300, 24), Target(0, 300, 2100)]
    factors = [Factors(target, rank, 0.01) for target, rank in zip(targets, (5, 20), strict=True)]

    def draw(layer: Factors) -> tuple[Tensor, Tensor]:
        down = torch.randn(layer.rank, layer.target.inputs, generator=random)
        return down, torch.randn(layer.target.outputs, layer.rank, generator=random)

    adapter = Lora(factors, draw, len(targets), dtype, device)
    x = torch.randn(5, 300, generator=random).to(device, dtype)
    found = torch.randn(5, 2124, generator=random).to(device, dtype)
    expected = found.clone()
    expected[1:4] += torch.cat([adapter.change(target, x[1:4]) for target in targets], 1)  # type: ignore[misc]
    blocks = [[0, 0, 0, 0], [1, 3, *divmod(adapter.address, 2**lora.ADDRESS_BITS)]]
    lora.add_products(found, x, targets, torch.tensor(blocks, dtype=torch.int32, device=device))
    _require_small(float(_errors(found, expected).max()), dtype, "torch's products")


def check_long_spans(runner: Runner, plain: Runner, sample_ids: list[int]) -> None:
    """Raise if the recurrent layers' kernels for prompts differ from the model's own code.

    This replaces both runners' pools.
    """
    length = LONGEST_NARROW + 3
    ids = list(itertools.islice(itertools.cycle(sample_ids), 2 * length))
    pages = pages_for(len(ids))
    logits = []
    for each in (runner, plain):
        each.allocate(PoolSize(pages, states=1))
        sequence = _sequence(list(range(pages)))
        sequence.next_state = FIRST_STATE
        each.run([Span(sequence, 0, ids[:length], 0)])
        sequence.state = FIRST_STATE
        logits.append(each.run([Span(sequence, length, ids[length:], length)])[:: length // 2])
    compare(logits[0], logits[1], runner.layout.dtype)


def check_graphs(runner: TritonRunner, sample_ids: list[int]) -> None:
    """Raise if a graph's replay differs from its step. This replaces the runner's pool."""
    layout = runner.layout
    runner.allocate(PoolSize(5, 5 if layout.window else 0, 2 if layout.states else 0))
    first = _sequence([0])
    second = _sequence([1])
    first.next_state = FIRST_STATE
    second.next_state = FIRST_STATE + 1
    runner.run_unrecorded([Span(first, 0, sample_ids[:9], 0)])
    runner.run([Span(second, 0, sample_ids[9:10], 0)])
    # From here on the states stay as they are, and spans that repeat store the same keys again.
    for sequence in (first, second):
        sequence.state = sequence.next_state
        sequence.next_state = SPARE_STATE
    decoding = [Span(first, 9, sample_ids[:1], 1), Span(second, 1, sample_ids[10:11], 1)]
    # A replay has made the second one's state and keys, so this shows that it stores them.
    at_once = Span(_sequence([2]), 0, sample_ids[9:11], 1)
    logits = runner.run_unrecorded([decoding[1], at_once])
    compare(logits[:1], logits[1:], layout.dtype)

    prompt = Span(_sequence([4, 2, 3]), 0, sample_ids[: LONGEST_NARROW + 1], 1)
    for bucket in runner.buckets:
        spans = list(itertools.islice(itertools.cycle(decoding), bucket - bucket // 8))
        compare(runner.run(spans).clone(), runner.run_unrecorded(spans), layout.dtype)
        if bucket > LONGEST_NARROW and not runner.records_decoding_only:
            spans[: len(prompt.ids)] = [prompt]
            compare(runner.run(spans).clone(), runner.run_unrecorded(spans), layout.dtype)


def check_feed(runner: TritonRunner, sample_ids: list[int], model: Any) -> None:
    """Raise if an id that stays on the device gives other logits than one from the host."""
    sequence = _sequence([0])
    expected = runner.run([Span(sequence, 0, sample_ids[1:3], 2)]).clone()
    runner.feed(torch.tensor(sample_ids[:2], dtype=torch.int32, device=model.device))
    found = runner.run([Span(sequence, 0, [0, sample_ids[2]], 2, source=1)])
    compare(found, expected, model.dtype)


def _sequence(pages: list[int]) -> Sequence:
    sequence = Sequence([])
    sequence.pages = pages
    sequence.window_pages = pages[::-1]
    return sequence


def _scattered_spans(
    ranges: list[tuple[int, int]], window: int, random: torch.Generator
) -> tuple[list[Span], PoolSize]:
    """Spans of picture tokens on shuffled pages, with those behind the window freed."""
    pages = 1 + sum(pages_for(start + count) for start, count in ranges)
    shuffled = iter((1 + torch.randperm(pages - 1, generator=random)).tolist())
    rows = itertools.count(-1, -1)
    spans = []
    for start, count in ranges:
        sequence = _sequence(list(itertools.islice(shuffled, pages_for(start + count))))
        freed = max(0, start + 1 - window) // PAGE
        sequence.window_pages[:freed] = [0] * freed
        spans.append(Span(sequence, start, list(itertools.islice(rows, count)), count))
    return spans, PoolSize(pages, pages if window else 0)


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """The relative error of each vector along the last dimension."""
    errors: Tensor = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return errors


def _require_small(error: float, dtype: torch.dtype, reference: str) -> None:
    if not error < _TOLERANCES[dtype]:  # a NaN fails too
        raise ArithmeticError(f"it differs from {reference} by {error:.2%}")
