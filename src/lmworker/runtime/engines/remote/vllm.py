"""vLLM, through `vllm serve`."""

import base64
import functools
import hashlib
import json
import logging
import re
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmworker.errors import EngineError, Unsupported
from lmworker.host import gpus
from lmworker.runtime.engines.remote import completions
from lmworker.runtime.engines.remote.base import Model, Offer, Request, Tokens
from lmworker.runtime.engines.remote.server import Server
from lmworker.runtime.generation import LogprobPairs
from lmworker.settings import Settings

log = logging.getLogger(__name__)

_MAX_JOBS = 256
_USUAL_JOB_TOKENS = 1024
_METRICS_SECONDS = 4
_MAX_TEMPERATURE = 2
_MIN_TEMPERATURE = 0.01
"""vLLM raises any lower temperature but 0 to this. Whoever asks for less means greedy."""
_MAX_BIASED_TOKENS = 1000
"""vLLM's GPU sampler raises past 1,024, which ends the server. The rest is room for our bans."""
_LONGEST_THAT_FITS = -1
"""With no `--max-model-len`, vLLM exits if the model's whole context does not fit."""
_DEFAULT_CUDA = "13"
_ADAPTERS_IN_A_STEP = 8
_ADAPTERS_LOADED = 64
_MAX_RANK = 64
"""vLLM keeps room for this rank in each of a step's slots, whatever the adapters have."""
_WITH_IMAGES = "inference/v1/generate"


class Vllm(Server):
    """Only its route for ids in and ids out takes images beside a prompt of ids."""

    program = "vllm"
    honours = frozenset({"dtype", "kv_cache_share", "memory_share", "step_tokens", "cuda_graphs"})
    _measured = 0.0

    def __init__(self, settings: Settings, model: Model) -> None:
        super().__init__(settings, model)
        self.honours |= {"adapter_dir"}

    @staticmethod
    def driver_warning(gpu: gpus.Gpu) -> str | None:
        """Only a warning, as there are builds of vLLM for older drivers."""
        if gpu.runs_cuda(_DEFAULT_CUDA):
            return None
        return (
            f"vLLM's default build is for CUDA {_DEFAULT_CUDA}, which needs driver "
            f"{gpus.least_driver(_DEFAULT_CUDA)} or later, and this one is {gpu.driver}"
        )

    def arguments(self, port: int) -> list[str]:
        """The worker's settings as its flags."""
        settings = self.settings
        draft = {"method": "draft_model", "model": settings.drafter, "num_speculative_tokens": 4}
        layout = {"backend": "xgrammar", "disable_any_whitespace": True}
        shares = filter(None, (settings.kv_cache_share, settings.memory_share))
        values = {
            "--host": "127.0.0.1",
            "--port": port,
            "--revision": settings.revision,
            "--tokenizer": settings.tokenizer,
            "--dtype": settings.dtype,
            "--max-model-len": settings.max_context or _LONGEST_THAT_FITS,
            "--max-num-seqs": settings.max_jobs or (_MAX_JOBS if self.gpus else 16),
            "--max-num-batched-tokens": settings.step_tokens,
            "--gpu-memory-utilization": min(shares, default=None),
            "--tensor-parallel-size": len(self.gpus),
            "--speculative-config": settings.drafter and json.dumps(draft),
            "--structured-outputs-config": json.dumps(layout),
            "--max-loras": settings.adapter_dir and _ADAPTERS_IN_A_STEP,
            "--max-cpu-loras": settings.adapter_dir and _ADAPTERS_LOADED,
            "--max-lora-rank": settings.adapter_dir and _MAX_RANK,
            "--generation-config": "vllm",  # or the model's own could cap max_tokens
        }
        switches = {
            "--enable-prompt-tokens-details": True,
            "--trust-remote-code": settings.trust_remote_code,
            "--no-enable-prefix-caching": not settings.prefix_cache,
            "--enable-lora": settings.adapter_dir,
            "--enforce-eager": not settings.cuda_graphs,
            "--enable-scale-out": self.model.renderer.places_images and settings.max_images,
        }
        given = [str(word) for flag, value in values.items() if value for word in (flag, value)]
        return ["serve", settings.model, *given, *(flag for flag, on in switches.items() if on)]

    def environment(self, pinned: dict[str, str]) -> dict[str, str]:
        """Many of its releases read only numbers here, which must then count as the driver does."""
        own = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"} if self.settings.adapter_dir else {}
        if not self.gpus or self.gpus[0].uuid.startswith("MIG-"):
            return own | pinned
        numbers = ",".join(str(gpu.number) for gpu in self.gpus)
        return own | {gpus.VISIBLE: numbers, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    async def inspect(self) -> Offer:
        """It does not publish `max_num_seqs`, so an attached one is sized by its KV pool."""
        card = self.served_name((await self.ask("v1/models"))["data"])
        self._name = card["id"]
        metrics = await self._metrics()
        capacity = int(self.flag("--max-num-seqs") or self.settings.max_jobs or 0)
        if not capacity:
            pool = _label(metrics, "num_gpu_blocks") * _label(metrics, "block_size")
            jobs = pool // min(card["max_model_len"], _USUAL_JOB_TOKENS) if pool else _MAX_JOBS
            capacity = max(1, min(jobs, _MAX_JOBS))
        lacks = {"no_repeat_ngram_size"}
        probe = {"model": self._name, "prompt": [0], "max_tokens": 1, "min_p": 0.5}
        if not await self.takes("v1/completions", probe):
            lacks |= {"min_p", "logit_bias"}  # as with speculative decoding
        probe = {"model": self._name, "token_ids": [0], "sampling_params": {"max_tokens": 1}}
        if not (self.model.renderer.places_images and await self.takes(_WITH_IMAGES, probe)):
            lacks.add("images")
        context = card["max_model_len"]
        was_fitted = self.flag("--max-model-len") == str(_LONGEST_THAT_FITS)
        if was_fitted and context < self.model.context_length:
            log.warning("The context is cut to %d tokens, all that vLLM has room for", context)
        return Offer(
            capacity,
            context,
            frozenset(lacks),
            max_logit_bias=completions.MAX_LOGIT_BIAS,
            max_biased_tokens=_MAX_BIASED_TOKENS,
            max_adapters=int(self.flag("--max-cpu-loras") or _ADAPTERS_IN_A_STEP),
        )

    async def load_adapter(self, name: str, folder: Path) -> None:
        """It reads the folder itself."""
        await self.ask("v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        """It has a route for that."""
        await self.ask("v1/unload_lora_adapter", {"lora_name": name})

    async def reads_alike(self, text: str, ids: list[int]) -> bool:
        """It has a route for that."""
        body = {"model": self._name, "prompt": text, "add_special_tokens": False}
        return bool((await self.ask("tokenize", body))["tokens"] == ids)

    async def check(self) -> None:
        """This also reads how full its pool is."""
        await super().check()
        if time.monotonic() - self._measured > _METRICS_SECONDS:
            self._measured = time.monotonic()
            found = re.search(r"^vllm:kv_cache_usage_perc\S* (\S+)", await self._metrics(), re.M)
            self.kv_usage = float(found[1]) if found else None

    def generate(self, request: Request) -> AsyncGenerator[Tokens, None]:
        """One streamed request."""
        fields = completions.sampling_fields(request, request.sampling)
        fields["temperature"] = _temperature(request.sampling.temperature)
        fields |= {"logprobs": request.logprobs, "allowed_token_ids": request.allowed_ids}
        if request.json_schema:
            fields["structured_outputs"] = {"json": request.json_schema}
        # It takes only some characters in a salt.
        salt = request.cache_salt and hashlib.sha256(request.cache_salt.encode()).hexdigest()
        body = {
            "model": request.adapter or self._name,
            "cache_salt": salt or None,
            **completions.STREAMED,
        }
        if request.images:
            encoded = (base64.b64encode(image.png).decode() for image in request.images)
            parts = [{"type": "image_url", "url": f"data:image/png;base64,{e}"} for e in encoded]
            body |= {"token_ids": request.token_ids, "content_parts": parts}
            events = self.stream(_WITH_IMAGES, {**body, "sampling_params": fields})
        else:
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
            events = self.stream("v1/completions", {**body, **fields, "prompt": request.token_ids})
        return completions.tokens_of(events, functools.partial(_read_logprobs, request.logprobs))

    async def _metrics(self) -> str:
        with suppress(EngineError):
            return str(await self.ask("metrics"))
        return ""


def _temperature(asked: float) -> float:
    if asked > _MAX_TEMPERATURE:
        raise Unsupported(
            f"vLLM takes no more than {_MAX_TEMPERATURE}, not {asked:g}", field="temperature"
        )
    return asked if asked >= _MIN_TEMPERATURE else 0.0


def _read_logprobs(count: int | None, logprobs: Any, ids: list[int]) -> list[LogprobPairs]:
    if "content" in logprobs:
        own = [entry["logprob"] for entry in logprobs["content"]]
        listed = (entry["top_logprobs"] for entry in logprobs["content"])
        others = [{each["token_id"]: each["logprob"] for each in top} for top in listed]
    else:
        own = logprobs["token_logprobs"]
        named = logprobs["top_logprobs"]
        others = [
            {int(name.partition(":")[2]): value for name, value in top.items()} for top in named
        ]
    return [completions.ranked(*row, count) for row in zip(ids, own, others, strict=True)]


def _label(metrics: str, name: str) -> int:
    found = re.search(rf'^vllm:cache_config_info.*[{{,]{name}="(\d+)"', metrics, re.M)
    return int(found[1]) if found else 0
