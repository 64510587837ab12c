"""A worker's settings."""

import base64
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from lmworker.settings.client import CommaList, Count, Seconds, ServiceSettings

MOST_JOBS = 4096
_SHORTEST_SECRET = 16
_MAKE_A_SECRET = 'make one with: echo "whsec_$(openssl rand -base64 32)"'
_Words = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda given: shlex.split(given) if isinstance(given, str) else given),
]
_DTYPE_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_ENGINE_ALIASES = {"llama.cpp": "llamacpp", "tensorrt-llm": "tensorrt", "trtllm": "tensorrt"}


def _checked_name(name: str) -> str:
    if not (0 < len(name) <= 200 and name.isprintable() and name == name.strip()):
        raise ValueError("should be 1 to 200 printable characters")
    return name


ModelName = Annotated[str, AfterValidator(_checked_name)]


class Settings(ServiceSettings):
    """A worker's settings."""

    model: Annotated[str, Field(min_length=1)] = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """A Hugging Face model id, a folder, or a .gguf file."""
    model_name: ModelName | None = None
    """What callers name in `model`. It stays known with no worker up, and its requests wait."""
    revision: str | None = None
    """The branch, tag or commit of a hub model."""
    device: str = "auto"
    """auto (CUDA, then MPS, then CPU), cpu, cuda, cuda:N or mps; cuda:N,M for an outside engine."""
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = "auto"
    """auto, float16 (fp16), bfloat16 (bf16) or float32 (fp32)."""
    engine: Annotated[str, Field(min_length=1)] = "auto"
    """What runs the model: auto, torch, vllm, llamacpp or tensorrt."""
    engine_url: str | None = Field(default=None, repr=False)
    """Attach to the engine's server at this URL instead of starting one."""
    engine_api_key: str | None = Field(default=None, repr=False)
    """The API key for the engine's server."""
    engine_model: str | None = None
    """The model's name on the server at engine_url, if it differs from model."""
    engine_command: _Words = ()
    """The engine's program, if it is not on PATH under its usual name."""
    engine_args: _Words = Field(default=(), repr=False)
    """Extra arguments for the engine's server, quoted as in a shell."""
    engine_wait: Seconds = 1800
    """Seconds that the engine's server may take to become healthy."""
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    """A Hugging Face id or a folder with the tokenizer and chat template (default: the model's)."""
    renderer: Annotated[str, Field(min_length=1)] = "auto"
    """The chat format: auto, hf, mistral, deepseek_v32, grok2, qwen_vl or none."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    trust_remote_code: bool = False
    """Run the Python code that a model ships."""
    max_jobs: Annotated[int, Field(ge=1, le=MOST_JOBS)] | None = None
    """The most jobs that the worker runs at once (default: 16 on a CPU, 64 on a GPU)."""
    preemption: bool = True
    """With every slot held, pause a job for a more urgent one or for a tenant below its share."""
    max_pause: Annotated[float, Field(ge=0.1, le=86400)] = 30
    """Seconds after which a paused job gets the next free slot, whatever else is waiting."""
    max_context: Annotated[int, Field(ge=2)] | None = None
    """The most tokens of prompt and answer together (default: the model's own limit)."""
    kv_cache_tokens: Annotated[int, Field(ge=16)] | None = None
    """The size of the KV cache in tokens (default: sized from free memory)."""
    kv_cache_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of free memory that the KV cache may use (default: 0.9 on CUDA, else 0.25)."""
    memory_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of its device's whole memory that the worker keeps within (default: all)."""
    step_tokens: Count | None = None
    """The most prompt tokens per step while other jobs stream (default: CPU 64, GPU 2048)."""
    prefix_cache: bool = True
    """Reuse the KV cache of a prompt prefix that an earlier job computed."""
    affinity_wait: Annotated[float, Field(ge=0, le=60)] = 1
    """The most seconds that a job is left to another worker, which has its prefix cached."""
    adapter_dir: Path | None = None
    """A folder of PEFT LoRA adapters, each in a folder that has its name."""
    adapter_max_bytes: Count = 2**30
    """The most memory that loaded adapters take. The least recently used are unloaded first."""
    cache_dir: Path = Path("~/.cache/lmworker/prompts")
    """The folder for named prompt caches. Workers can share it."""
    cache_max_bytes: Count = 10 * 2**30
    """The size limit for named prompt caches. The least recently used are deleted first."""
    max_image_pixels: Count = 64_000_000
    """The most pixels in an image, before it is scaled."""
    speculation: bool = True
    """Speculative decoding, by n-gram lookup and with any drafter. It pauses where it is slower."""
    drafter: Annotated[str, Field(min_length=1)] | None = None
    """A draft model for speculative decoding: smaller, and with the same tokenizer."""
    native_kernels: bool = True
    """Use lmworker's own kernels for x86-64 and CUDA, if they support the model."""
    cuda_graphs: bool = True
    """Replay small steps from CUDA graphs. Needs native_kernels."""
    overlap: bool = True
    """Prepare each step while the GPU runs the previous one. Needs native_kernels and CUDA."""
    quantization: Literal["none", "int8", "int4"] = "none"
    """none, int8 or int4. They change answers slightly, and are faster on a CPU but not a GPU."""
    startup_cache_dir: Path = Path("~/.cache/lmworker/startup")
    """The folder for quantized weights and the results of checks, which shorten the next start."""
    chunk_interval: Annotated[float, Field(ge=0, le=0.05)] = 0.03
    """Tokens within this many seconds are sent as one chunk. Under load it grows up to fourfold."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """CPU threads for the model (default: one for each core)."""
    name: str | None = None
    """The worker's name in events and in Celery (default: lmworker-PID@HOST)."""
    lease: Annotated[float, Field(ge=1, le=3600)] = 5
    """If the worker is frozen or cut off for this many seconds, others take over its jobs."""
    grace: Seconds = 20
    """Seconds that a stopping worker keeps running its jobs before it hands them over."""
    target_wait: Annotated[float, Field(ge=0.1, le=1e9)] = 30
    """The seconds within which waiting jobs should start, for the metric workers_needed."""
    takeover_wait: Seconds = 3600
    """Seconds that a job waits for a new worker before it fails with worker_lost."""
    model_wait: Seconds = 120
    """Seconds before a job fails with model_changed, if only other models' workers are left."""
    max_solo_losses: Count = 2
    """How many workers may die during a suspect job's trials before it fails with worker_lost."""
    max_grammar_seconds: Annotated[float, Field(gt=0, le=3600)] = 0.7
    """The most CPU seconds that a schema, a grammar or a regex may take to compile."""
    max_grammar_memory: Count = 160 * 2**20
    """The most bytes of memory that it may take to compile."""
    step_timeout: Annotated[float, Field(ge=1, le=1e9)] = 300
    """If one engine step takes this many seconds, the worker hands its jobs back and exits."""
    gpus_per_worker: Annotated[int, Field(ge=1, le=64)] = 1
    """How many GPUs an outside engine gets. Unless set, vLLM gets as many as the weights need."""
    claims_dir: Path | None = None
    """A folder of lock files, with which the workers on one host each claim a free GPU."""
    health_file: Path | None = None
    """The file to which the worker writes its state for `lmworker health`."""
    webhook_secret: CommaList = Field(default=(), repr=False, validate_default=True)
    """whsec_ and base64, which signs webhooks. Give two, with a comma, while you change it."""

    @field_validator("webhook_secret")
    @classmethod
    def _signing_keys(cls, secrets: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if info.data.get("webhook_hosts") and not secrets:
            raise ValueError(f"is needed with webhook_hosts; {_MAKE_A_SECRET}")
        for secret in secrets:
            match = re.fullmatch(r"whsec_([A-Za-z0-9+/]+)={0,2}", secret)
            if not match or len(match[1]) % 4 == 1:
                raise ValueError(f"should be whsec_ and base64; {_MAKE_A_SECRET}")
            if len(base64.b64decode(match[1] + "==")) < _SHORTEST_SECRET:
                raise ValueError(f"has fewer than {_SHORTEST_SECRET} bytes; {_MAKE_A_SECRET}")
        return secrets

    @field_validator("device", "dtype", "quantization", mode="before")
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
