"""Prompts from a Hugging Face tokenizer and its Jinja chat template."""

import copy
import dataclasses
import functools
import inspect
import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

import jinja2.meta
from llguidance.hf import from_tokenizer
from transformers.utils.chat_template_utils import mark_control_tokens

from lmworker.errors import ConfigError, InvalidRequest, Unsupported
from lmworker.runtime.renderers.base import Conversation, ModelFiles, Prompt, Renderer

_PLAIN = (
    "{% for message in messages %}{{ raise_exception('no tools') if message.role == 'tool' }}"
    "{{ message.role | capitalize }}: {{ message.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_PLAIN_LABEL = re.compile(r"(?<=[\r\n])(?=(?:System|User|Assistant):)")
_LONG_TEXT = 20_000
_BREAK = mark_control_tokens(".", re.compile("."))[0]
"""transformers drops this mark, and lets no token span the place where it stood."""


class HFRenderer(Renderer):
    """Uses the model's template, another one, or plain role labels if there is neither."""

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._short_lock, self._long_lock = threading.Lock(), threading.Lock()
        self._decode = getattr(tokenizer, "backend_tokenizer", tokenizer).decode
        self.has_template = bool(template is not None or tokenizer.chat_template)
        if not self.has_template:
            adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
            self._template = "{{ bos_token }}" * adds_bos + _PLAIN
        self._read_tokens(tokenizer)
        self._appends_primer = self._wants_parts = False
        if not self._keeps_a_message():  # vision models' templates may read only lists of parts
            self._wants_parts = True
            self._wants_parts = self._keeps_a_message()
        if template is not None:
            self._check_template()
        # A model may have a second template, for conversations with tools.
        sources = {tokenizer.get_chat_template(self._template, tools) for tools in (None, ())}
        taken = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        self.variables = frozenset(_names_read(sources) - (taken - {"documents"}))
        self._appends_primer = self._loses_the_system_message_to_a_primer()

    @classmethod
    def load(cls, files: ModelFiles, template: str | None) -> Self:
        """From the tokenizer that transformers finds."""
        renderer = cls(files.tokenizer(), template)
        if not renderer.encode("a", False):
            raise ConfigError("renderer: the model has no tokenizer files; none takes token ids")
        config = files.file("config.json")
        if config and "vision_config" in json.loads(config.read_bytes()):
            renderer.places_images = renderer.has_template
        return renderer

    def render(self, conversation: Conversation) -> Prompt:
        """A conversation as the model reads it."""
        messages, primer = conversation.messages, conversation.primer
        if primer and self._appends_primer:
            text, ids = self.render(dataclasses.replace(conversation, primer=""))
            return Prompt(text + primer, ids + self.encode_as_text(primer))
        messages = messages + [{"role": "assistant", "content": primer}] * bool(primer)
        if not self.has_template:
            messages = [{**m, "content": _PLAIN_LABEL.sub(" ", m["content"])} for m in messages]
        if self._wants_parts:
            messages = [{**message, "content": _parts(message["content"])} for message in messages]
        inputs = {"conversation": messages, "tools": conversation.tools, **conversation.variables}
        options = {
            "chat_template": self._template,
            "add_generation_prompt": conversation.add_generation_prompt and not primer,
            "continue_final_message": bool(primer),
        }
        try:
            text = self._tokenizer.apply_chat_template(**inputs, **options, tokenize=False)
            ids = self._ids_of(inputs, options, len(text))
        except Exception as error:  # a template is a program, and can raise anything
            # transformers quotes the whole conversation after its first line.
            cause = str(error).partition("\n")[0][:300]
            raise InvalidRequest(f"messages: the chat template refuses them: {cause}") from None
        return Prompt(text, ids)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A whole text as written, with at most one BOS at its start."""
        with self._borrow(len(text)) as tokenizer:
            ids: list[int] = tokenizer.encode(
                text, add_special_tokens=add_special_tokens, verbose=False
            )
            bos = tokenizer.bos_token
            doubled = ids[:2] == [tokenizer.bos_token_id] * 2 and not text.startswith(bos * 2)
        return ids[1:] if doubled else ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """Ids as text, special ones included."""
        text: str = self._decode(list(token_ids), skip_special_tokens=False)
        return text

    def vocabulary(self) -> Mapping[str, int]:
        """The tokenizer's own names."""
        return dict(self._tokenizer.get_vocab())

    def grammar_tokenizer(self, size: int, end_ids: list[int]) -> Any:
        """The same tokenizer, for llguidance."""
        try:
            return from_tokenizer(self._tokenizer, max(size, len(self._tokenizer)), end_ids)
        except ValueError as error:
            raise Unsupported(f"llguidance cannot read its tokenizer: {error}") from None

    def _token_name(self, token: int) -> str:
        """Reading the whole vocabulary for this would hold the GIL while jobs run."""
        return str(self._tokenizer.convert_ids_to_tokens(token))

    def _read_tokens(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder.items()
        marked = [token_id for token_id, token in added if token.special]
        self.special_ids = frozenset([*tokenizer.all_special_ids, *marked])
        self.controls = {
            token.content: token_id for token_id, token in added if not token.content.isspace()
        }
        named = {role: getattr(tokenizer, f"{role}_token") for role in ("bos", "eos", "pad", "unk")}
        self.roles = {role: text for role, text in named.items() if text}
        self.end_ids = frozenset({tokenizer.eos_token_id} - {None})
        self.longest_token = max(map(len, tokenizer.get_vocab()), default=1)

    def _ids_of(self, inputs: dict[str, Any], options: dict[str, Any], size: int) -> list[int]:
        """transformers keeps the control tokens in values as text, but not those in keys."""

        def ids(marked: dict[str, Any]) -> list[int]:
            with self._borrow(size) as tokenizer:
                found: list[int] = tokenizer.apply_chat_template(
                    **marked, **options, sanitize_control_tokens=True, return_dict=False
                )
            return found

        marked, fenced = (
            {name: _with_keys(value, change) for name, value in inputs.items()}
            for change in (self._marked, self._fenced)
        )
        if marked == fenced:
            return ids(marked)
        controls = set(self.controls.values())
        return min(map(ids, (marked, fenced)), key=lambda ids: sum(n in controls for n in ids))

    def _marked(self, key: str) -> str:
        return str(mark_control_tokens(key, self._any_control))

    def _fenced(self, key: str) -> str:
        """Qwen3-Coder's template writes keys as tags, which would make a token of `|im_end|`."""
        rest = self._any_control.sub(" ", key)
        fence = _BREAK if self._any_control.search(f"<{rest}></{rest}>") else ""
        return fence + self._marked(key) + fence

    @contextmanager
    def _borrow(self, characters: int) -> Iterator[Any]:
        """A tokenizer for this thread alone, since encoding changes its settings.

        Long texts take turns at a copy, so that short ones never wait behind them.
        """
        if characters < _LONG_TEXT:
            with self._short_lock:
                yield self._tokenizer
        else:
            with self._long_lock:
                yield self._copy

    @functools.cached_property
    def _copy(self) -> Any:
        with self._short_lock:
            return copy.deepcopy(self._tokenizer)

    def _check_template(self) -> None:
        text = "What is the time?"
        try:
            prompt = self.render(Conversation([{"role": "user", "content": text}]))
        except InvalidRequest as error:
            cause = error.message.partition("them: ")[2]
            raise ConfigError(f"chat_template: fails on a single user message: {cause}") from None
        if text not in prompt.text:
            raise ConfigError("chat_template: leaves the user's message out of the prompt")

    def _keeps_a_message(self) -> bool:
        with suppress(InvalidRequest):
            return "Mark" in self.render(Conversation([{"role": "user", "content": "Mark"}])).text
        return False

    def _loses_the_system_message_to_a_primer(self) -> bool:
        """Mistral's templates write it only if the user's message is the last."""
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        with suppress(InvalidRequest):
            plain, primed = (self.render(Conversation(messages, primer=p)) for p in ("", "Oh"))
            return "Be brief." in plain.text and "Be brief." not in primed.text
        return False


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_keys(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _with_keys(item, change) for key, item in value.items()}
    return [_with_keys(item, change) for item in value] if isinstance(value, list) else value


def _names_read(sources: set[str]) -> set[str]:
    """The variables that templates take. The `generation` tag is transformers' own."""
    jinja = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    trees = [jinja.parse(re.sub(r"\{%-?\s*(end)?generation\s*-?%}", "", each)) for each in sources]
    read = {n.name for tree in trees for n in tree.find_all(jinja2.nodes.Name) if n.ctx == "load"}
    return read & {name for tree in trees for name in jinja2.meta.find_undeclared_variables(tree)}
