"""GGUF files for llama.cpp: a tiny random model, and a projector that lets it see."""

import numpy as np
import torch
import transformers

from benchmarks.peers import write_gguf
from tests.support.models import SMOL

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else '<filename>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
"""SmolLM2's tokenizer has no token for an image, so another stands in."""


def save_small(folder, seed=0, width=64):
    """A folder and a file of one random model, with SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, chat_template=TEMPLATE)
    shape = {"hidden_size": width, "intermediate_size": 128, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 8192}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), initializer_range=0.3, bos_token_id=1, eos_token_id=2, **shape
    )
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_gguf(model, folder / "small.gguf", tokenizer)
    return folder / "small.gguf"


def save_projector(path, width=64):
    """One layer of Gemma 3's kind, for pictures of 32 pixels."""
    import gguf

    writer, random = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0)
    sizes = {"image_size": 32, "preproc_image_size": 32, "patch_size": 8, "block_count": 1}
    sizes |= {"embedding_length": 32, "feed_forward_length": 32, "projection_dim": width}
    for name, value in {**sizes, "attention.head_count": 2, "projector.scale_factor": 2}.items():
        writer.add_uint32(f"clip.vision.{name}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name in ("mean", "std"):
        writer.add_array(f"clip.vision.image_{name}", [0.5] * 3)
    writer.add_string("clip.projector_type", "gemma3")
    for name in ("has_vision_encoder", "use_gelu"):
        writer.add_bool(f"clip.{name}", True)
    shapes = {"v.patch_embd": (32, 3, 8, 8), "v.position_embd": (16, 32), "v.post_ln": (32,)}
    shapes |= {
        "mm.input_projection": (32, width),
        "mm.soft_emb_norm": (32,),
        "v.blk.0.ln1": (32,),
        "v.blk.0.ln2": (32,),
    }
    products = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")
    for name, shape in {**shapes, **{f"v.blk.0.{name}": (32, 32) for name in products}}.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.3, shape).astype(np.float32))
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()
    return path
