"""Which renderer a model's files call for."""

import json
import logging
import re

from lmworker.runtime.renderers.base import ModelFiles

log = logging.getLogger(__name__)

MISTRAL_FILES = ("tekken.json", *(f"tokenizer.model.v{n}" for n in ("7m1", "7", "3", "2", "1")))
_HF_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


def choose(files: ModelFiles, has_own_template: bool) -> str:
    """A renderer's name. Each file that a hub model lacks costs a request, so few are tried."""

    def has(*names: str) -> bool:
        return any(map(files.file, names))

    config = files.file("config.json")
    kind = json.loads(config.read_bytes()).get("model_type", "") if config else ""
    if has(*_HF_FILES):
        if re.match("m(i|ini)[sx]tral", kind) and not has_own_template and has(*MISTRAL_FILES):
            return "mistral"
        if re.match(r"qwen[\d_]*_vl", kind):
            return "qwen_vl"
        return "deepseek_v32" if kind == "deepseek_v32" else "hf"
    if has("tokenizer.tok.json"):
        return "grok2"
    if has(*MISTRAL_FILES):
        return "mistral"
    log.warning("The model has no tokenizer files, so this worker takes and gives only token ids")
    return "none"
