"""DeepSeek V3.2, which ships a tokenizer and no chat template."""

from importlib.resources import files
from typing import Any

from lmworker.runtime.renderers.hf import HFRenderer


class DeepSeekV32Renderer(HFRenderer):
    """The model's own tokenizer, with our template for its format."""

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        own = (files(__package__) / "deepseek_v32.jinja").read_text(encoding="utf-8")
        super().__init__(tokenizer, own if template is None else template)
