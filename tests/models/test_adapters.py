"""LoRA adapters on the CPU's kernels and on torch's, against PEFT."""

import json
import shutil
import threading

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lmworker import ConfigError, Error, InvalidRequest, ModelChanged, TooLarge, Unsupported
from tests.support.adapters import greedy, merged, save_adapter, skeleton
from tests.support.models import Served, reference_greedy
from tests.support.waiting import until

PROMPT = list(range(5, 42))
JOB = {"prompt": PROMPT, "max_tokens": 8, "ignore_eos": True}
KINDS = {
    "all": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "odd": {"r": 3, "lora_alpha": 7, "use_rslora": True, "target_modules": r".*1\.\w+\.\w+_proj"},
    "patterns": {
        "r": 40,
        "target_modules": ["k_proj", "up_proj", "down_proj", "o_proj"],
        "rank_pattern": {"layers.0.self_attn.k_proj": 1, "down_proj": 17},
        "alpha_pattern": {"^model.layers.1.*o_proj": 90.5},
    },
    "ends": {"r": 20, "lora_alpha": 2, "target_modules": ["embed_tokens", "lm_head"]},
}


def with_peft(model, folder, **config):
    torch.manual_seed(len(folder.name))
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **config)).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "native"),
    [
        *((name, True) for name in ("llama", "qwen2", "qwen3_5_text", "gemma4_text")),
        *((name, False) for name in ("llama", "gemma3_text")),
    ],
)
def test_jobs_with_any_adapters_or_none_share_steps_and_equal_peft(tiny, tmp_path, name, native):
    model = tiny(name)
    references = {kind: with_peft(model, tmp_path / kind, **own) for kind, own in KINDS.items()}
    with Served(model, adapter_dir=tmp_path, native_kernels=native) as served:
        assert served.engine.features["native_kernels"] == native
        for kind in KINDS:
            served.answer(prompt=[3], max_tokens=1, adapter=kind)
        before = served.steps
        jobs = {kind: served.start(**JOB, adapter=kind, logprobs=0) for kind in KINDS}
        twin = served.start(**JOB, adapter="all")
        plain = served.start(**JOB)
        served.finish(*jobs.values(), twin, plain)
        assert served.steps - before < 6 * JOB["max_tokens"] / 2
    assert plain.token_ids == reference_greedy(model, PROMPT, 8)
    assert twin.token_ids == jobs["all"].token_ids
    for kind, job in jobs.items():
        assert job.token_ids == greedy(references[kind], PROMPT, 8) != plain.token_ids, kind
        with torch.no_grad():
            expected = references[kind](torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max()
        assert job.take().logprobs[0]["logprob"] == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_with_no_family_takes_them_too(tiny, tmp_path):
    reference = with_peft(tiny("phi3"), tmp_path / "a", r=8, target_modules="all-linear")
    with Served(tiny("phi3"), adapter_dir=tmp_path) as served:
        answer = served.answer(**JOB | {"prompt": PROMPT[:9]}, adapter="a")
    assert answer.token_ids == greedy(reference, PROMPT[:9], 8)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    "settings", [{"dtype": "bfloat16"}, {"dtype": "auto", "quantization": "int8"}], ids=str
)
def test_they_work_on_narrow_and_quantized_weights(tiny, tmp_path, settings, native):
    model = tiny("llama")
    changes = save_adapter(skeleton(model), tmp_path / "a", size=0.15)
    with torch.no_grad():
        expected = merged(model, changes)(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)

    def error(answer):
        found = answer.logprobs[0]["top_logprobs"]
        return max(abs(each["logprob"] - expected[each["token_id"]]) for each in found)

    with Served(model, adapter_dir=tmp_path, native_kernels=native, **settings) as served:
        assert error(served.answer(**JOB, logprobs=5, adapter="a")) < 0.6
        assert error(served.answer(**JOB, logprobs=5)) > 2


@pytest.fixture(scope="module")
def shared(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    caches = tmp_path_factory.mktemp("caches")
    # Room for two adapters of rank 16.
    settings = {"adapter_dir": folder, "adapter_max_bytes": 400_000, "cache_dir": caches}
    with Served(tiny("llama"), **settings) as served:
        served.folder = folder
        served.save = lambda name, **own: save_adapter(
            skeleton(tiny("llama")), folder / name, **own
        )
        yield served


def test_no_cached_prefix_crosses_adapters_or_their_versions(shared):
    def cached(**fields):
        shared.finish(job := shared.start(**JOB, cache_salt="crossing", **fields))
        return job.cached_tokens

    shared.save("one", seed=1)
    shared.save("two", seed=2)
    asked = [{}, {"adapter": "one"}, {"adapter": "two"}]
    assert [cached(**fields) for fields in asked * 2] == [0, 0, 0, 32, 32, 32]
    shared.save("one", seed=3)
    assert cached(adapter="one") == 0

    shared.prefill(name="saved", prompt=list(range(50, 90)), adapter="two")
    plans = [
        shared.runtime.plan({"prompt": [*range(50, 95)], "cache": "saved", **f}) for f in asked
    ]
    found = [shared.runtime.generation(plan).saved_prefix is not None for plan in plans]
    assert found == [False, False, True]


def test_a_takeover_needs_the_adapter_that_began_the_answer(shared):
    shared.save("taken", seed=4)
    plan = shared.runtime.plan({**JOB, "adapter": "taken"})
    assert plan.fingerprint("m") != "m"
    shared.save("taken", seed=5)
    with pytest.raises(ModelChanged, match="began this answer"):
        shared.runtime.load_adapter(shared.runtime.generation(plan), lambda: False, True)
    shutil.rmtree(shared.folder / "taken")
    with pytest.raises(ModelChanged):
        shared.runtime.load_adapter(shared.runtime.generation(plan), lambda: False, True)


def test_a_job_waits_for_room_and_later_jobs_do_not_pass_it(shared):
    def attached(name):
        job = shared.runtime.generation(shared.runtime.plan({**JOB, "adapter": name}))
        threading.Thread(target=shared.runtime.load_adapter, args=(job, lambda: job.over)).start()
        return job

    for seed, name in enumerate("abc", 10):
        shared.save(name, seed=seed)
    store = shared.runtime.adapters
    a, b = attached("a"), attached("b")
    until(lambda: a.adapter and b.adapter)
    c = attached("c")
    until(lambda: store._is_short_of_room)
    later = attached("b")
    until(lambda: len(store._line) == 2)
    a.halt()
    until(lambda: c.adapter and later.adapter)
    assert [store.listing()[name] for name in "abc"] == [False, True, True]
    shared.save("huge", rank=200)
    with pytest.raises(TooLarge, match="adapter_max_bytes"):
        shared.start(**JOB, adapter="huge")


def test_a_job_that_has_ended_gives_up_its_adapter_and_never_runs_without_it(shared, monkeypatch):
    for seed, name in enumerate("def", 20):
        shared.save(name, seed=seed)
    ended = shared.runtime.generation(shared.runtime.plan({**JOB, "adapter": "d"}))
    shared.runtime.load_adapter(ended, lambda: False)
    ended.halt()
    for name in "ef":
        shared.answer(**JOB, adapter=name)
    assert ended.adapter is None

    scheduler, added = shared.engine.scheduler, []
    add = scheduler.add
    monkeypatch.setattr(scheduler, "add", lambda *args: (added.append(args[0]), add(*args)))
    shared.engine.submit(ended)
    shared.answer(**JOB, adapter="f")
    assert [sequence.adapter is not None for sequence in added] == [True]


def test_an_adapter_that_is_limited_does_not_exist_for_other_tenants(shared):
    shared.save("private")
    access = shared.folder / "private" / "lmworker.toml"
    access.write_text('tenants = ["acme"]\r\n', "utf-8-sig")
    assert shared.answer(**JOB, adapter="private", tenant="acme").cause == "length"
    for name in ("private", "absent"):
        with pytest.raises(InvalidRequest, match=f"there is none named '{name}'$"):
            shared.start(**JOB, adapter=name, tenant="other")
    for wrong in ('tenant = ["acme"]', 'tenants = "acme corp"', "tenants = [acme]", ""):
        access.write_text(wrong)
        with pytest.raises(InvalidRequest, match=r"lmworker\.toml"):
            shared.start(**JOB, adapter="private", tenant="acme")


def edit_weights(edit):
    def apply(folder):
        tensors = load_file(folder / "adapter_model.safetensors")
        edit(tensors, min(tensors))
        save_file(tensors, folder / "adapter_model.safetensors")

    return apply


def edit_config(**changes):
    def apply(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return apply


FAULTS = {
    "use_dora": edit_config(use_dora=True),
    "a_later_variant": edit_config(a_later_variant={"on": 1}),
    "pissa": edit_config(init_lora_weights="pissa"),
    "IA3": edit_config(peft_type="IA3"),
    "shapes": edit_config(r=8),
    "pattern": edit_config(alpha_pattern={"(": 1}),
    "JSON": lambda folder: (folder / "adapter_config.json").write_text("{"),
    "No such file": lambda folder: (folder / "adapter_config.json").unlink(),
    "safetensors": lambda f: (f / "adapter_model.safetensors").rename(f / "adapter_model.bin"),
    "cannot be loaded": lambda f: (f / "adapter_model.safetensors").write_bytes(b"cut short"),
    "finite": edit_weights(lambda tensors, key: tensors[key].fill_(torch.nan)),
    "only one of": edit_weights(lambda tensors, key: tensors.pop(key)),
    "lm_head.weight": edit_weights(
        lambda tensors, _: tensors.update({"base_model.model.lm_head.weight": torch.ones(300, 64)})
    ),
    "vision": edit_weights(
        lambda tensors, key: tensors.update({"vision.q.lora_A.weight": tensors[key] + 1})
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_broken_adapter_fails_its_own_job_with_the_cause(shared, tiny, cause):
    name = f"broken-{list(FAULTS).index(cause)}"
    shared.save(name)
    FAULTS[cause](shared.folder / name)
    neighbour = shared.start(**JOB)
    with pytest.raises(Error, match=cause) as refusal:
        shared.start(**JOB, adapter=name)
    assert (refusal.value.field, name in refusal.value.message) == ("adapter", True)
    assert shared.finish(neighbour) == [reference_greedy(tiny("llama"), PROMPT, 8)]


def test_a_worker_that_cannot_have_adapters_says_so(tiny, tmp_path):
    with Served(tiny("llama")) as served, pytest.raises(Unsupported, match="adapter_dir"):
        served.start(**JOB, adapter="a")
    for model, folder in ((tiny("bloom"), tmp_path), (tiny("llama"), tmp_path / "absent")):
        with pytest.raises(ConfigError, match="adapter_dir"):
            Served(model, adapter_dir=folder)
    with pytest.raises(ConfigError, match="memory_share"):
        Served(tiny("llama"), memory_share=0.0001)
