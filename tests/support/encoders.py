"""Small encoders with random weights, saved as sentence-transformers saves them."""

import json
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SHAPE = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "max_position_embeddings": 130,
    "initializer_range": 0.1,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32}
TINY = {
    "bert": {},
    "xlm-roberta": {},
    "mpnet": {},
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    "qwen3": _DECODER,
    "gemma3_text": {**_DECODER, "sliding_window": 6, "use_bidirectional_attention": True},
}


def letter_tokenizer(has_types, longest=128):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *string.printable]
    pieces += [f"##{letter}" for letter in string.printable]
    own = Tokenizer(models.WordPiece({p: at for at, p in enumerate(pieces)}, unk_token="<unk>"))
    own.pre_tokenizer = pre_tokenizers.Whitespace()
    second = "$B:1 </s>:1" if has_types else "</s> $B </s>"
    own.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", f"<s> $A </s> {second}", [("<s>", 0), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own,
        model_max_length=longest,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * has_types],
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
    )


def save_encoder(name, folder, auto=transformers.AutoModel, tokenizer=None, **changes):
    tokenizer = tokenizer or letter_tokenizer(has_types=name == "bert")
    shape = {**SHAPE, **TINY[name], "vocab_size": len(tokenizer), **changes}
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(name, **shape))
    for weight in model.parameters():
        if weight.ndim == 1:  # norms and biases start as ones and zeros, which would hide faults
            weight.data += torch.randn_like(weight) * 0.2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_embedder(name, folder, pooling, after=(), usage=None, **changes):
    """`after` has Dense or Normalize, and `usage` is config_sentence_transformers.json."""
    save_encoder(name, folder, **changes)
    width = changes.get("hidden_size", SHAPE["hidden_size"])
    modules = []
    for at, kind in enumerate(["Transformer", "Pooling", *after]):
        path = f"{at}_{kind}" if at else ""
        (folder / path).mkdir(exist_ok=True)
        kind_name = f"sentence_transformers.models.{kind}"
        modules.append({"idx": at, "name": str(at), "path": path, "type": kind_name})
        if kind == "Pooling":
            _write(folder / path / "config.json", {"word_embedding_dimension": width, **pooling})
        if kind == "Dense":
            sizes = {"in_features": width, "out_features": 24}
            activation = {"activation_function": "torch.nn.modules.activation.Tanh"}
            _write(folder / path / "config.json", sizes | activation)
            weights = {"linear.weight": torch.randn(24, width) / 8, "linear.bias": torch.randn(24)}
            save_file(weights, folder / path / "model.safetensors")
    _write(folder / "modules.json", modules)
    _write(folder / "config_sentence_transformers.json", usage or {})
    return str(folder)


def _write(path, value):
    path.write_text(json.dumps(value))
