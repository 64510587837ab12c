"""What only a real vLLM can show: `make test-vllm`."""

import re
import urllib.request

import pytest
import torch
from safetensors.torch import load_file, save_file

from lmworker import Error
from tests.engines.conftest import VLLM_HOME, real_vllm
from tests.support.adapters import merged, save_adapter, skeleton
from tests.support.checkpoints import COMPRESSED_TENSORS, edit_config
from tests.support.models import reference_model, save_tiny, tiny_tokenizer
from tests.support.pictures import SMOLVLM, asking, drawn
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not VLLM_HOME, reason="make test-vllm runs these")


def test_vllm_aborts_a_prefill_and_takes_pictures():
    def gauge(name):
        with urllib.request.urlopen(f"{served.engine.engine._url}/metrics") as reply:
            return float(re.search(rf"^vllm:{name}{{\S* (\S+)", reply.read().decode(), re.M)[1])

    one_tile = ["--mm-processor-kwargs", '{"size": {"longest_edge": 512}}']
    few = ["--limit-mm-per-prompt", '{"image": 1}']
    with real_vllm(SMOLVLM, engine_args=one_tile + few, step_tokens=128) as served:
        request = {"prompt": list(range(100, 2100)), "max_tokens": 1}
        job = served.start(**request)
        until(lambda: gauge("kv_cache_usage_perc"))
        job.end("cancelled")
        until(lambda: not gauge("kv_cache_usage_perc"))
        served.finish(again := served.start(**request))
        assert (job.token_ids, again.cached_tokens < 1500) == ([], True)
        for colour in ("red", "blue"):
            asked = asking(drawn(colour, (256, 256)), "What colour is the shape?")
            answer = served.answer(messages=asked, max_tokens=10, logprobs=2)
            assert colour in answer.text.lower(), answer.cause
            assert [len(each["top_logprobs"]) for each in answer.logprobs][:1] == [2]


def test_auto_gives_vllm_a_quantized_model_and_its_context_is_fitted(tmp_path, caplog):
    folder, context = tmp_path / "model", 2**20
    # vLLM ends if logprobs name a token that the tokenizer lacks.
    shape = {"vocab_size": len(tiny_tokenizer()), "head_dim": 64, "initializer_range": 0.06}
    save_tiny("llama", folder, **shape, max_position_embeddings=context)
    expected = (
        reference_model(str(folder))(torch.tensor([[1, 50]])).logits[0, -1].detach().log_softmax(0)
    )
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[f"{name}_scale"] = scale = weights[name].abs().amax(1, keepdim=True) / 127
        weights[name] = (weights[name] / scale).round().to(torch.int8)
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, quantization_config=COMPRESSED_TENSORS)
    little_room = {"VLLM_CPU_KVCACHE_SPACE": "1"}  # GiB, and the whole context would take 2
    chosen = {"engine": "auto", "max_context": None}
    with real_vllm(str(folder), little_room, **chosen) as served:
        assert served.runtime.model.engine == "vllm"
        assert 1000 < served.engine.context_length < context
        assert "The context is cut" in caplog.text
        [found] = served.answer(prompt=[1, 50], max_tokens=1, logprobs=20).logprobs
    assert len(found["top_logprobs"]) == 20
    for each in found["top_logprobs"]:
        assert each["logprob"] == pytest.approx(float(expected[each["token_id"]]), abs=0.1)


def test_adapters_pass_through_and_a_broken_one_fails_alone(tmp_path):
    shape = {"vocab_size": len(tiny_tokenizer()), "head_dim": 64, "initializer_range": 0.06}
    model = save_tiny("llama", tmp_path / "model", **shape)
    folder = tmp_path / "adapters"
    changes = {name: save_adapter(skeleton(model), folder / name, seed=ord(name)) for name in "abc"}
    save_adapter(skeleton(model), folder / "wide", rank=128)
    room = ["--max-loras", "2", "--max-cpu-loras", "2"]
    with real_vllm(model, adapter_dir=folder, max_context=256, engine_args=room) as served:
        with pytest.raises(Error, match=r"'wide'.*rank"):
            served.start(prompt=[1], adapter="wide")
        for name in ("a", "b", None, "c", "a"):
            logits = merged(model, changes.get(name, {}))(torch.tensor([[1, 50]])).logits
            expected = logits[0, -1].detach().log_softmax(0)
            own = {"adapter": name} if name else {}
            [found] = served.answer(prompt=[1, 50], max_tokens=1, logprobs=5, **own).logprobs
            for each in found["top_logprobs"]:
                assert each["logprob"] == pytest.approx(float(expected[each["token_id"]]), abs=0.1)
