"""Whether a device works and a model fits it, from the model's configuration alone."""

import os
import re
from collections.abc import Iterator

import psutil
import torch

from lmworker.errors import Error
from lmworker.findings import Finding, size
from lmworker.gpus import Gpu
from lmworker.runtime import devices
from lmworker.runtime.checkpoint import Checkpoint
from lmworker.runtime.engines import registry
from lmworker.runtime.engines.remote import loading as remote
from lmworker.runtime.engines.remote.llamacpp import LlamaCpp
from lmworker.runtime.engines.remote.process import locate
from lmworker.runtime.engines.remote.server import Server
from lmworker.runtime.engines.sizing import stated_context
from lmworker.runtime.gguf import GgufFile
from lmworker.settings import Settings

_LONGEST_WAIT = 5
_SPARE = 2**30
"""For the process itself, and a step's activations."""


def findings(settings: Settings, groups: list[list[Gpu]], sharers: int) -> Iterator[Finding]:
    """`groups` has each worker's GPUs. Without any, `sharers` workers share main memory."""
    try:
        engine = registry.choose(settings)
        kind = registry.find(engine) if engine != "torch" else None
    except Error as error:
        yield Finding("Engine", "fail", error.message, "Check engine and engine_url.")
        return
    if settings.engine_url:
        yield _attached(settings, engine)
        return
    verdict, fault = Finding("Engine", "ok", engine), None
    if kind and issubclass(kind, Server):
        name, *leading = settings.engine_command or [kind.program]
        if not (program := locate(name)):
            fix = "Install it, or set engine_command."
            verdict = Finding("Engine", "fail", f"{engine} needs {name}, which is not on PATH", fix)
        elif groups:
            fault = kind.unusable_gpu([program, *leading])
    yield verdict
    yield _unusable(fault) if fault else _device(settings, groups, engine)
    try:
        yield _fit(*_needs(settings, bool(groups)), groups, sharers)
    except Error as error:
        yield Finding("Model", "fail", error.message, "Check model, revision and HF_TOKEN.")
    except NotImplementedError as error:
        yield Finding("Model", "warn", f"its size is unknown, as {error}", "Start a worker to see.")


def _attached(settings: Settings, engine: str) -> Finding:
    """It attaches as a worker would, which checks the key, the model and the tokenizer."""
    try:
        runtime = remote.load(settings.model_copy(update={"engine_wait": _LONGEST_WAIT}), engine)
    except Error as error:
        return Finding("Engine", "fail", error.message, f"Start {engine} there, or mend that.")
    runtime.engine.stop()
    runtime.engine.run(lambda: None)  # returns at once, and closes the connection and the loop
    return Finding("Engine", "ok", f"{engine} serves this model at engine_url")


def _unusable(fault: str) -> Finding:
    cause, _, fix = fault.rpartition(": ")
    return Finding("GPU", "fail", cause, f"To mend it: {fix}.")


def _device(settings: Settings, groups: list[list[Gpu]], engine: str) -> Finding:
    used = [gpu for group in groups for gpu in group]
    text = f"{len(used)} of {used[0].name}, driver {used[0].driver}" if used else "none is in use"
    if engine != "torch" or settings.device == "cpu":
        return Finding("GPU", "ok", text)
    if fault := devices.unusable_gpu():
        return _unusable(fault)
    if settings.device == "mps" and not torch.backends.mps.is_available():
        return _unusable("MPS is not available on this machine: use --device auto")
    if used and torch.cuda.is_available():
        built = [int(digits) for arch in torch.cuda.get_arch_list() for digits in _digits(arch)]
        for index in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(index)
            if not any(each // 10 == major and each % 10 <= minor for each in built):
                text = f"torch {torch.__version__} has no kernels for sm_{major}{minor}"
                return Finding("GPU", "fail", text, "Install a build of torch that has them.")
    return Finding("GPU", "ok", f"{text}; torch {torch.__version__}")


def _digits(arch: str) -> list[str]:
    return re.findall(r"sm_(\d+)", arch)


def _needs(settings: Settings, on_gpu: bool) -> tuple[int, int]:
    """Bytes of weights, and of the least keys and values that hold a full context."""
    if settings.is_gguf:
        file = GgufFile(settings.model, settings.revision)
        slots, tokens = LlamaCpp.room(settings, file.context_length)  # it takes all at its start
        return os.path.getsize(file.path), slots * tokens * file.token_bytes
    is_narrow = on_gpu and settings.dtype == "auto"
    width = 2 if is_narrow else devices.choose_dtype(settings.dtype, torch.device("cpu")).itemsize
    weights = context = 0
    for setting, revision in (("model", settings.revision), ("drafter", None)):
        if not (name := getattr(settings, setting)):
            continue
        files = Checkpoint(setting, name, revision, settings.trust_remote_code)
        config = files.config()
        if getattr(config, "quantization_config", None):
            raise NotImplementedError("its weights are quantized")
        text, weights = config.get_text_config(), weights + files.parameter_count() * width
        if heads := getattr(text, "num_attention_heads", None):
            head = getattr(text, "head_dim", None) or text.hidden_size // heads
            shape = text.num_hidden_layers * (getattr(text, "num_key_value_heads", 0) or heads)
            tokens = settings.max_context or stated_context(config) or 0
            context += 2 * shape * head * width * tokens
    return weights, context


def _fit(weights: int, context: int, groups: list[list[Gpu]], sharers: int) -> Finding:
    if groups and all(gpu.memory for group in groups for gpu in group):
        total = min(sum(gpu.memory or 0 for gpu in group) for group in groups)
        free = min(sum(gpu.free or 0 for gpu in group) for group in groups)
    else:
        total, free = (
            psutil.virtual_memory().total // sharers,
            devices.free_main_memory() // sharers,
        )
    text = f"its weights take {size(weights)}"
    text += f" and its context {size(context)}" * bool(context)
    text += f"; a worker has {size(total)}, of which {size(free)} are free"
    if weights + _SPARE > total:
        fix = (
            "Take a smaller model or dtype, a GGUF file, or an outside engine with gpus_per_worker."
        )
        return Finding("Model", "fail", text, fix)
    if weights + _SPARE > free:
        return Finding(
            "Model", "warn", text, "Stop what holds the memory, unless it is this worker."
        )
    if weights + context + _SPARE > free:
        return Finding("Model", "warn", text, "Lower max_context.")
    return Finding("Model", "ok", text)
