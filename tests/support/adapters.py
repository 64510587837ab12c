"""Random LoRA adapters in PEFT's format, written without PEFT, and their merged models."""

import json

import torch
import transformers
from safetensors.torch import save_file


def save_adapter(model, folder, rank=16, seed=0, targets=("_proj",), size=0.1, **config):
    """`model` may be a skeleton. Returns the change to each weight, by the layer's name."""
    random = torch.Generator().manual_seed(seed)
    tensors = {}
    changes = {}
    for name, layer in model.named_modules():
        if name.endswith(targets) and isinstance(layer, torch.nn.Linear):
            down = torch.randn(rank, layer.in_features, generator=random) * size
            up = torch.randn(layer.out_features, rank, generator=random) * size
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
            changes[name] = lambda down=down, up=up: 2 * up @ down
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    modules = sorted({name.rpartition(".")[2] for name in changes})
    own = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(own | config))
    return changes


def skeleton(model):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(model)
        return transformers.AutoModelForCausalLM.from_config(config)


def merged(model, changes):
    """The model in float32, with an adapter's changes in its weights."""
    own = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for name, change in changes.items():
        own.get_submodule(name).weight.data = own.get_submodule(name).weight.data + change()
    return own


def greedy(model, ids, count):
    ids = torch.tensor([ids])
    limits = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits
    )
    return output[0, ids.shape[1] :].tolist()
