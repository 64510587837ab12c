"""Settings, each from a flag, else `LMWORKER_<NAME>`, else a TOML file."""

import difflib
import os
import re
import shlex
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from lmworker.errors import ConfigError

ENV_PREFIX = "LMWORKER_"

_Count = Annotated[int, Field(ge=1, le=10**12)]
_Seconds = Annotated[float, Field(ge=0, le=1e9)]
_Retention = Annotated[int, Field(ge=1, le=10**9)]
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9._:/-]{1,200}$")]
_Words = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda given: shlex.split(given) if isinstance(given, str) else given),
]
_DTYPE_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_ENGINE_ALIASES = {"llama.cpp": "llamacpp", "tensorrt-llm": "tensorrt", "trtllm": "tensorrt"}


class ClientSettings(BaseModel):
    """What clients and workers share."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, str_strip_whitespace=True
    )

    redis_url: str = Field(default="redis://localhost:6379/0", repr=False)
    """Where Redis is: a redis, rediss, unix or sentinel URL."""
    queue: _Name = "lmworker"
    """The queue, which serves one model."""
    key_prefix: _Name = "lmworker"
    """The start of every key and channel name."""
    redis_wait: _Seconds = 60
    """Seconds that a client waits for a Redis that has gone away."""
    event_retention: _Retention = 3600
    """Seconds to keep a job's events after it ends."""
    result_retention: _Retention = 86400
    """Seconds to keep a job's result after it ends."""
    max_queue_length: _Count = 100_000
    """The most waiting jobs that a client will add to."""
    max_request_bytes: _Count = 16 * 2**20
    """The largest request, as UTF-8 JSON."""
    max_messages: _Count = 10_000
    """The most messages in a request."""
    max_stop_strings: _Count = 64
    """The most stop strings in a request."""
    max_stop_length: _Count = 1024
    """The most characters in a stop string."""
    max_grammar_bytes: _Count = 2**20
    """The most bytes of `tools`, or of a schema, a grammar, a regex or choices."""
    max_images: Annotated[int, Field(ge=0, le=1024)] = 16
    """The most images in a request. At 0, a worker serves a vision model's text alone."""
    max_nesting: Annotated[int, Field(ge=5, le=128)] = 64
    """The deepest nesting of lists and objects in a request."""

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("takes a value, not true or false")
        return value

    @classmethod
    def load(cls, given: Mapping[str, Any], config: Path | None = None) -> Self:
        """Settings from `given`, where None means not given, the environment and a file."""
        config = config or _config_from_environment()
        shared = {**(_read_toml(config) if config else {}), **_read_environment()}
        values = {name: value for name, value in shared.items() if name in cls.model_fields}
        for name, value in given.items():
            if name not in cls.model_fields:
                raise ConfigError(_unknown(name, cls))
            if value is not None:
                values[name] = value
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name, cause = str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ")
            shown = "" if not cls.model_fields[name].repr else f" (got {fault['input']!r})"
            raise ConfigError(f"{name}: {cause}{shown}") from None


class Settings(ClientSettings):
    """A worker's settings."""

    model: Annotated[str, Field(min_length=1)] = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """A Hugging Face model id, a folder, or a .gguf file."""
    revision: str | None = None
    """The branch, tag or commit of a hub model."""
    device: str = "auto"
    """auto (CUDA, then MPS, then CPU), cpu, cuda, cuda:N or mps; cuda:N,M for an outside engine."""
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = "auto"
    """auto, float16 (fp16), bfloat16 (bf16) or float32 (fp32)."""
    engine: Annotated[str, Field(min_length=1)] = "auto"
    """What runs the model: auto, torch, vllm, llamacpp or tensorrt."""
    engine_url: str | None = Field(default=None, repr=False)
    """A running server of that engine's, to use in place of starting one."""
    engine_api_key: str | None = Field(default=None, repr=False)
    """The key that the engine's server asks for."""
    engine_model: str | None = None
    """The name under which the server at engine_url has the model, if that is another."""
    engine_command: _Words = ()
    """The engine's program, if it is not on PATH under its usual name."""
    engine_args: _Words = Field(default=(), repr=False)
    """More arguments for the engine's server, quoted as in a shell."""
    engine_wait: _Seconds = 1800
    """Seconds that the engine's server may take to become healthy."""
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    """A Hugging Face id or a folder with the tokenizer and chat format (the model's own)."""
    renderer: Annotated[str, Field(min_length=1)] = "auto"
    """The chat format: auto, hf, mistral, deepseek_v32, grok2, qwen_vl or none."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    trust_remote_code: bool = False
    """Run the Python code that a model ships."""
    max_jobs: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The most jobs at once (16 on a CPU, 64 on a GPU)."""
    max_context: Annotated[int, Field(ge=2)] | None = None
    """The most tokens of prompt and answer together (the model's own limit)."""
    kv_cache_tokens: Annotated[int, Field(ge=16)] | None = None
    """The size of the KV pool in tokens (sized from free memory)."""
    kv_cache_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the free memory that the KV pool may take (0.9 on CUDA, else 0.25)."""
    step_tokens: _Count | None = None
    """The most prompt tokens in a step beside running streams (64 on a CPU, 2048 on a GPU)."""
    prefix_cache: bool = True
    """Reuse the keys and values of a prompt's start that an earlier job computed."""
    cache_dir: Path = Path("~/.cache/lmworker/prompts")
    """The folder of named prompt caches, which workers can share."""
    cache_max_bytes: _Count = 10 * 2**30
    """The most that those caches take together. The least recently used go first."""
    max_image_pixels: _Count = 64_000_000
    """The most pixels in an image, before it is scaled."""
    speculation: bool = True
    """Guess ahead from the text so far, and with any drafter, where that pays."""
    drafter: Annotated[str, Field(min_length=1)] | None = None
    """A smaller model with the same tokenizer, to guess ahead with."""
    native_kernels: bool = True
    """Use lmworker's own kernels where they apply, for x86-64 and for CUDA."""
    cuda_graphs: bool = True
    """With those kernels on CUDA, replay small steps from recorded graphs."""
    quantization: Literal["none", "int8"] = "none"
    """none, or int8 weights, which save memory and change the answers a little."""
    chunk_interval: Annotated[float, Field(ge=0, le=0.05)] = 0.03
    """Seconds within which a job's tokens share a chunk; up to four times that under load."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """CPU threads for the model (one for each core)."""
    name: str | None = None
    """The worker's name in events and in Celery (lmworker-PID@HOST)."""
    lease: Annotated[float, Field(ge=1, le=3600)] = 5
    """Seconds of silence after which a worker's jobs go to another."""
    grace: _Seconds = 20
    """Seconds that a stopping worker goes on before it hands its jobs over."""
    takeover_wait: _Seconds = 3600
    """Seconds that a started job waits for a new worker before it is overdue."""
    model_wait: _Seconds = 120
    """Seconds that a started job waits for a worker with its model, once another has come."""
    max_solo_losses: _Count = 2
    """How many workers a job may lose while it runs alone."""
    step_timeout: Annotated[float, Field(ge=1, le=1e9)] = 300
    """Seconds after which one engine step counts as stuck."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """debug, info, warning or error."""

    @field_validator("device", "dtype", "quantization", "log_level", mode="before")
    @classmethod
    def _any_letter_case(cls, value: Any) -> Any:
        word = str(value).strip().lower()
        return _DTYPE_ALIASES.get(word, word)

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        value = re.sub(r"\s*,\s*(cuda:)?", ",", value)
        if re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+(,[0-9]+)*)?", value):
            return value
        raise ValueError("should be auto, cpu, cuda, cuda:N, cuda:N,M or mps")

    @field_validator("engine")
    @classmethod
    def _engine_as_typed(cls, value: str) -> str:
        return value if ":" in value else _ENGINE_ALIASES.get(value.lower(), value.lower())

    @field_validator("engine_url")
    @classmethod
    def _http_url(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"https?://[^\s/:][^\s]*", value):
            raise ValueError("should look like http://HOST:PORT")
        return value

    @property
    def is_gguf(self) -> bool:
        """Whether the model is a GGUF file."""
        return self.model.lower().endswith(".gguf")

    def changed(self, *names: str) -> set[str]:
        """Those of some settings that do not have their defaults."""
        return {n for n in names if getattr(self, n) != type(self).model_fields[n].default}

    def as_environment(self) -> dict[str, str]:
        """The variables that give a child process these settings."""
        chosen = self.model_dump(exclude_unset=True, exclude_none=True)
        return {
            ENV_PREFIX + name.upper(): shlex.join(value) if isinstance(value, tuple) else str(value)
            for name, value in chosen.items()
        }


def read_text(path: Path) -> str:
    """A text file that a user saved, with or without a byte-order mark."""
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def check_environment() -> None:
    """Refuse a variable that looks like a misspelt setting. Others may be the user's own."""
    for variable in os.environ:
        name = variable.removeprefix(ENV_PREFIX).lower()
        if variable.startswith(ENV_PREFIX) and name not in Settings.model_fields:
            for close in difflib.get_close_matches(name, Settings.model_fields, 1, cutoff=0.85):
                raise ConfigError(
                    f"{variable} is not a setting; did you mean {ENV_PREFIX}{close.upper()}?"
                )


def _config_from_environment() -> Path | None:
    path = os.environ.get(ENV_PREFIX + "CONFIG")
    return Path(path) if path else None


def _read_environment() -> dict[str, str]:
    # An empty variable is an unset one: Compose passes `${NAME:-}` that way.
    found = {name: os.environ.get(ENV_PREFIX + name.upper()) for name in Settings.model_fields}
    return {name: value for name, value in found.items() if value}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise ConfigError(f"{path}: settings go at the top level, not under [{key}]")
        if name not in Settings.model_fields:
            raise ConfigError(f"{path}: {_unknown(key, Settings)}")
        if name in values:
            raise ConfigError(f"{path}: {name} is set twice")
        values[name] = value
    return values


def _unknown(name: str, kind: type[ClientSettings]) -> str:
    close = difflib.get_close_matches(name.lower(), kind.model_fields, n=1)
    return f"unknown setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
