"""Writes a model's folder once, with random weights and a tokenizer: `... checkpoint SHAPE DIR`."""

import hashlib
import itertools
import shutil
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tokenizers
import transformers

from benchmarks.gpu import models

_BOS = "<|begin_of_text|>"
_EOS = "<|eot_id|>"
_SPECIAL_TOKENS = [_BOS, _EOS, "<|start_header_id|>", "<|end_header_id|>"]
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n{{ message.content }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}"
    "<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_SPACE = "Ġ"
"""How byte-level BPE writes one."""


def write(shape, folder):
    """Do nothing if this very code has written the folder before."""
    sources = Path(__file__).read_bytes() + Path(models.__file__).read_bytes()
    recipe = f"{shape} {hashlib.sha256(sources).hexdigest()}"
    stamp = folder / "recipe.txt"
    if stamp.exists() and stamp.read_text() == recipe:
        print(f"{folder} is up to date.")
        return
    if stamp.exists():
        shutil.rmtree(folder)
    # A folder with no stamp is someone else's, and this raises rather than write over it.
    folder.mkdir(parents=True)
    stamp.write_text("unfinished")

    model = models.random_model(shape)
    tokenizer = make_tokenizer(model.config.vocab_size)
    for config in (model.config, model.generation_config):
        config.bos_token_id = tokenizer.bos_token_id
        config.eos_token_id = tokenizer.eos_token_id
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="2GB")
    (folder / "blobs").mkdir()
    with ThreadPoolExecutor() as threads:
        sizes = list(threads.map(_link_to_blob, list(folder.glob("*.safetensors"))))
    stamp.write_text(recipe)
    print(f"Wrote {sum(sizes) / 1e6:,.0f} MB of weights to {folder}.")


def make_tokenizer(size):
    """Byte-level BPE, as Llama 3 has, in which every id decodes: to a byte or a made-up word."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = list(itertools.islice(_words(), size - len(pieces) - len(_SPECIAL_TOKENS)))
    vocabulary = {piece: token for token, piece in enumerate(pieces + words)}
    merges = [(word[:-1], word[-1]) for word in words]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=_BOS, eos_token=_EOS, chat_template=_CHAT_TEMPLATE
    )


def _words():
    """Shortest first, so that each is an earlier piece and one more letter."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield _SPACE + "".join(letters)


def _link_to_blob(path):
    """Name a file for its hash, as the hub's cache does, so that no worker hashes it again."""
    with path.open("rb") as file:
        blob = Path("blobs", hashlib.file_digest(file, "sha256").hexdigest())
    path.rename(path.parent / blob)
    path.symlink_to(blob)
    return path.stat().st_size


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
