"""Adapters on the Triton kernels, with and without graphs, against merged weights."""

import pytest
import torch

from lmworker.runtime.adapters.targets import Target
from lmworker.runtime.adapters.weights import Factors, Lora
from lmworker.runtime.engines.gpu import checks
from lmworker.runtime.engines.gpu.kernels import attention, lora
from tests.support.adapters import greedy, merged, save_adapter, skeleton
from tests.support.models import Served


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernel_agrees_with_torch_and_the_check_can_fail(device, dtype, monkeypatch):
    checks.check_adapters(dtype, device)
    monkeypatch.setattr(lora, "add_products", lambda *_: None)
    with pytest.raises(ArithmeticError):
        checks.check_adapters(dtype, device)


def test_the_kernel_looks_ids_up_in_an_adapted_table(device):
    table = Target(0, 50, 40, is_embedding=True)
    down, up = torch.randn(20, 50), torch.randn(40, 20)
    adapter = Lora([Factors(table, 20, 0.5)], lambda _: (down, up), 1, torch.float32, device)
    ids = torch.tensor([7, 49, 0], dtype=torch.int32)
    out = torch.zeros(3, 40, device=device)
    blocks = torch.tensor([[0, 3, *divmod(adapter.address, 2**lora.ADDRESS_BITS)]]).int()
    lora.add_products(out, ids.to(device), [table], blocks.to(device))
    assert torch.allclose(out.cpu(), 0.5 * down.T[ids] @ up.T, atol=1e-4)


@pytest.mark.parametrize(("name", "is_fused"), [("llama", True), ("llama4_text", False)])
def test_jobs_with_two_adapters_and_none_share_graphs(
    tiny, device, tmp_path, monkeypatch, name, is_fused
):
    if device.type == "cpu":  # the interpreter is slow
        monkeypatch.setattr(attention, "_MAX_SPLITS", 1)
    model = tiny(name, num_attention_heads=2, num_key_value_heads=1)
    changes = {
        "a": save_adapter(skeleton(model), tmp_path / "a", 20, 1, ("_proj", "lm_head")),
        "b": save_adapter(skeleton(model), tmp_path / "b", 4, 2, ("v_proj",), size=0.4),
        None: {},
    }
    prompts = {"a": list(range(5, 40)), None: [9, 8, 7], "b": [9, 8, 7]}
    settings = {"device": str(device), "max_jobs": 3, "speculation": False, "max_context": 64}
    with Served(model, adapter_dir=tmp_path, **settings) as served:
        features = served.engine.features
        assert (features["cuda_graphs"], features["fused_layers"]) == (True, is_fused)
        jobs = [
            served.start(prompt=ids, max_tokens=3, ignore_eos=True, **{"adapter": a} if a else {})
            for a, ids in prompts.items()
        ]
        answers = served.finish(*jobs)
    assert answers == [greedy(merged(model, changes[a]), ids, 3) for a, ids in prompts.items()]
    assert answers[1] != answers[2]
