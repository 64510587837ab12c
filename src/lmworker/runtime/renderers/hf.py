"""Prompts from a Hugging Face tokenizer and its Jinja chat template."""

import copy
import functools
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jinja2

from lmworker.errors import ConfigError, InvalidRequest, Unsupported
from lmworker.requests import Message, RenderFields
from lmworker.results import RenderResult, SpecialToken

_PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_PLAIN_LABEL = re.compile(r"(?<=[\r\n])(?=(?:System|User|Assistant):)")
_LONG_TEXT = 20_000


class HFRenderer:
    """Uses the model's template, another one, or plain role labels if there is neither."""

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._short_lock, self._long_lock = threading.Lock(), threading.Lock()
        self._decode = getattr(tokenizer, "backend_tokenizer", tokenizer).decode
        self.has_template = bool(template is not None or tokenizer.chat_template)
        if template is None and not self.has_template:
            adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
            self._template = "{{ bos_token }}" * adds_bos + _PLAIN
        else:
            self._template = tokenizer.get_chat_template() if template is None else template
        self.special_tokens = {
            role: SpecialToken(id=getattr(tokenizer, f"{role}_token_id"), text=text)
            for role in ("bos", "eos", "pad", "unk")
            if (text := getattr(tokenizer, f"{role}_token"))
        }
        added = tokenizer.added_tokens_decoder.items()
        marked = [token_id for token_id, token in added if token.special]
        self.special_ids = frozenset([*tokenizer.all_special_ids, *marked])
        self.longest_token = max(map(len, tokenizer.get_vocab()), default=1)
        if template is not None:
            self._check_template()

    def render(self, request: RenderFields) -> RenderResult:
        """A conversation as the model reads it."""
        messages = [self._plain(message, at) for at, message in enumerate(request["messages"])]
        if primer := request.get("primer", ""):
            messages.append({"role": "assistant", "content": primer})
        options = {
            "chat_template": self._template,
            "add_generation_prompt": request.get("add_generation_prompt", True) and not primer,
            "continue_final_message": bool(primer),
        }
        try:
            with self._borrow(sum(len(message["content"]) for message in messages)) as tokenizer:
                apply = functools.partial(tokenizer.apply_chat_template, messages, **options)
                text = apply(tokenize=False)
                ids = apply(sanitize_control_tokens=True, return_dict=False)
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            # transformers quotes the whole conversation after its first line.
            cause = str(error).partition("\n")[0][:300]
            raise InvalidRequest(f"messages: the chat template refuses them: {cause}") from None
        # A template that trims its messages takes the primer's last spaces with it.
        if text == text.rstrip() and (spaces := primer[len(primer.rstrip()) :]):
            text, ids = text + spaces, ids + self.encode_continuation(spaces)
        return RenderResult(
            formatted_prompt=text, template_applied=self.has_template, token_ids=ids, primer=primer
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A whole text as written, with at most one BOS at its start."""
        with self._borrow(len(text)) as tokenizer:
            ids: list[int] = tokenizer.encode(
                text, add_special_tokens=add_special_tokens, verbose=False
            )
            bos = tokenizer.bos_token
            doubled = ids[:2] == [tokenizer.bos_token_id] * 2 and not text.startswith(bos * 2)
        return ids[1:] if doubled else ids

    def encode_continuation(self, text: str) -> list[int]:
        """Text that follows other ids. An anchor takes the space that some tokenizers put first."""
        for anchor in ("\n", "a") if text else ():
            head, whole = self.encode(anchor, False), self.encode(anchor + text, False)
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self.encode(text, False) if text else []

    def decode(self, token_ids: Sequence[int]) -> str:
        """Ids as text, special ones included."""
        text: str = self._decode(list(token_ids), skip_special_tokens=False)
        return text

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

    def _plain(self, message: Message, at: int) -> dict[str, str]:
        """A message with its content as one string, which every template can read."""
        role, content = message["role"], message.get("content") or ""
        if role == "tool" or message.get("tool_calls"):
            raise Unsupported(f"messages[{at}]: this worker does not offer tool calls")
        if isinstance(content, list):
            if other := [part["type"] for part in content if part["type"] != "text"]:
                raise Unsupported(f"messages[{at}].content: this model reads no {other[0][:64]!a}")
            content = "".join(part["text"] for part in content)
        if role == "developer" and role not in self._template:
            role = "system"
        if not self.has_template:
            content = _PLAIN_LABEL.sub(" ", content)
        name = message.get("name")
        return {"role": role, "content": content, **({"name": name} if name else {})}

    def _check_template(self) -> None:
        text = "What is the time?"
        try:
            prompt = self.render({"messages": [{"role": "user", "content": text}]})
        except InvalidRequest as error:
            cause = error.message.partition("them: ")[2]
            raise ConfigError(f"chat_template: fails on a single user message: {cause}") from None
        if text not in prompt.formatted_prompt:
            raise ConfigError("chat_template: leaves the user's message out of the prompt")
