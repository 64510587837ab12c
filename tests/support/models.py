"""Real and tiny random models, and a way to drive a runtime with no queue."""

import functools
import tempfile
import threading

import torch
import transformers

from lmworker.protocol.answer import Answer
from lmworker.runtime.loading import load
from lmworker.settings import Settings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
_STARTUP_CACHE = tempfile.TemporaryDirectory()
"""So that no test depends on an earlier run's checks, or leaves weights in the user's home."""

_SHAPE = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_QWEN3_5 = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [6, 5, 5],
    },
}
TINY = {
    "llama": {"head_dim": 32},
    "llama3": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_size": 96,
        "head_dim": 96,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e4,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "qwen2": {"head_dim": 32, "intermediate_size": 101, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "mistral": {"head_dim": 64, "sliding_window": 24},
    "gemma3_text": {
        "head_dim": 32,
        "sliding_window": 24,
        "tie_word_embeddings": False,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mixtral": {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False},
    "gemma2": {"head_dim": 32, "attn_logit_softcapping": 2.0, "tie_word_embeddings": False},
    "dynamic_rope": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
    },
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": {
        **_QWEN3_5,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "gemma4_text": {
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": 24,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 300,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": False,
    },
    # As the large ones: experts, and full layers whose keys are their values.
    "gemma4_moe": {
        "model_type": "gemma4_text",
        "head_dim": 32,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
        "tie_word_embeddings": False,
    },
    "gemma": {"head_dim": 32, "tie_word_embeddings": False},
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 40,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
    },
    "gpt_oss": {
        "head_dim": 32,
        "sliding_window": 24,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "llama4_text": {
        "head_dim": 32,
        "attention_chunk_size": 24,
        "no_rope_layers": [1, 0],
        "floor_scale": 8,
        "attn_scale": 0.5,
        "num_local_experts": 4,
        "intermediate_size_mlp": 96,
    },
    # As Phi-4-mini, but with the switch where the tests' answers cross it.
    "phi3": {
        "original_max_position_embeddings": 40,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0] * 6,
            "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
        },
    },
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "num_local_experts": 4,
        "shared_intermediate_size": 64,
    },
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 16},
    # Packing would break it: its attention is its own, with ALiBi.
    "bloom": {"tie_word_embeddings": False, "initializer_range": 0.5},
}
NATIVE = ("llama", "qwen2", "mistral", "qwen3_5_moe_text", "gemma4_text")
FAMILIES = (
    *("llama", "llama3", "qwen2", "qwen3", "mistral", "mixtral", "qwen3_moe", "gemma"),
    *("qwen3_5_text", "qwen3_5_moe_text", "gemma2", "gemma3_text", "gemma4_text", "gemma4_moe"),
)
UNPACKABLE = ("bloom",)


def tiny_tokenizer(**options):
    """SentencePiece's habits: a BOS, a space before the first word, and bytes for the rest."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", "▁a", "▁t", "he", "▁the"]
    merges = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocabulary, merges, add_bos_token=True, **options)


def save_tiny(name, folder, seed=0, **changes):
    config = transformers.AutoConfig.for_model(
        **{"model_type": name, **_SHAPE, **TINY[name], **changes}
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1:  # norms and biases start as ones and zeros, which would hide faults
            weight.data += torch.randn_like(weight) * 0.2
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a state that fades within a token or two would hide them too
            weight.data -= 4
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@functools.lru_cache(maxsize=1)
def reference_model(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def reference_greedy(model, prompt_ids, count, **options):
    ids = torch.tensor([prompt_ids])
    limits = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    output = reference_model(model).generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits, **options
    )
    return output[0, len(prompt_ids) :].tolist()


class Served:
    """A runtime whose engine is running."""

    def __init__(self, model, **settings):
        chosen = {"model": model, "device": "cpu", "dtype": "float32"}
        chosen |= {"startup_cache_dir": _STARTUP_CACHE.name, **settings}
        self.runtime = load(Settings.load(chosen))
        self.engine, self.steps, self.fault = self.runtime.engine, 0, None
        self._stepped = threading.Condition()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def start(self, after=(), **request):
        pictures = self.runtime.pictures(request)
        plan = self.runtime.plan({"temperature": 0, **request}, None, pictures)
        generation = self.runtime.generation(plan, pictures)
        generation.replay(Answer(token_ids=list(after)))
        self.runtime.load_adapter(generation, lambda: False, bool(after))
        self.engine.submit(generation)
        return generation

    def prefill(self, **request):
        generation, rows = self.runtime.prefill(request)
        self.runtime.load_adapter(generation, lambda: False)
        self.engine.submit(generation)
        return self.runtime.save(request["name"], generation.plan, rows.result(120))

    def wait(self, condition):
        with self._stepped:
            assert self._stepped.wait_for(lambda: condition() or self.fault, 120)

    def finish(self, *generations):
        self.wait(lambda: all(generation.over for generation in generations))
        assert self.fault is None
        return [generation.token_ids for generation in generations]

    def answer(self, **request):
        self.finish(generation := self.start(**request))
        return generation.take()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.stop()
        self._thread.join(30)

    def _run(self):
        try:
            self.engine.run(self._on_step)
        except Exception as error:
            self.fault = error
            self._on_step()

    def _on_step(self):
        with self._stepped:
            self.steps += 1
            self._stepped.notify_all()
