"""Whether a device works and a model fits it, from the model's configuration alone."""

import os
import re
from collections.abc import Iterator

import psutil
import torch

from lmworker.errors import Error
from lmworker.host.diagnosis import Diagnosis, size
from lmworker.host.gpus import Gpu, GpuFault
from lmworker.runtime import devices
from lmworker.runtime.encoders.recipe import find_encoder, read_recipe
from lmworker.runtime.engines import registry
from lmworker.runtime.engines.remote import loading as remote
from lmworker.runtime.engines.remote.llamacpp import LlamaCpp
from lmworker.runtime.engines.remote.process import locate
from lmworker.runtime.engines.remote.server import Server
from lmworker.runtime.engines.sizing import default_capacity
from lmworker.runtime.model.gguf import GgufFile
from lmworker.runtime.preflight import checks, memory
from lmworker.runtime.preflight.gpu_count import SPARE_BYTES
from lmworker.settings import Settings

_LONGEST_WAIT = 5
_TASKS = {"embedding": "embed", "reranker": "rerank"}


def diagnoses(settings: Settings, groups: list[list[Gpu]], sharers: int) -> Iterator[Diagnosis]:
    """`groups` has each worker's GPUs. Without any, `sharers` workers share main memory."""
    try:
        if encoder := find_encoder(settings):
            read_recipe(*encoder)
            yield Diagnosis("Engine", "ok", "torch")
            yield _device(settings, groups, "torch")
            yield Diagnosis("Model", "ok", f"{settings.model} is for the task {_TASKS[encoder[1]]}")
            return
        engine = registry.choose(settings)
        kind = registry.find(engine) if engine != "torch" else None
    except Error as error:
        yield Diagnosis("Engine", "fail", error.message, "Check model, engine and engine_url.")
        return
    if settings.engine_url:
        yield _attached(settings, engine)
        return
    verdict = Diagnosis("Engine", "ok", engine)
    fault = None
    if kind and issubclass(kind, Server):
        name, *leading = settings.engine_command or [kind.program]
        if not (program := locate(name)):
            fix = "Install it, or set engine_command."
            verdict = Diagnosis(
                "Engine", "fail", f"{engine} needs {name}, which is not on PATH", fix
            )
        elif groups:
            fault = kind.unusable_gpu([program, *leading])
    yield verdict
    yield _unusable(fault) if fault else _device(settings, groups, engine)
    if groups and kind and issubclass(kind, Server) and (text := kind.driver_warning(groups[0][0])):
        yield Diagnosis("Driver", "warn", text, "Update the driver, or take a build for its CUDA.")
    yield from _model(settings, engine, groups, sharers)


def _attached(settings: Settings, engine: str) -> Diagnosis:
    """It attaches as a worker would, which checks the key, the model and the tokenizer."""
    try:
        runtime = remote.load(settings.model_copy(update={"engine_wait": _LONGEST_WAIT}), engine)
    except Error as error:
        return Diagnosis("Engine", "fail", error.message, f"Start {engine} there, or mend that.")
    runtime.engine.stop()
    runtime.engine.run(lambda: None)  # returns at once, and closes the connection and the loop
    return Diagnosis("Engine", "ok", f"{engine} serves this model at engine_url")


def _unusable(fault: GpuFault) -> Diagnosis:
    return Diagnosis("GPU", "fail", fault.cause, f"To mend it: {fault.fix}.")


def _device(settings: Settings, groups: list[list[Gpu]], engine: str) -> Diagnosis:
    used = [gpu for group in groups for gpu in group]
    text = f"{len(used)} of {used[0].name}, driver {used[0].driver}" if used else "none is in use"
    if engine != "torch" or settings.device == "cpu":
        return Diagnosis("GPU", "ok", text)
    if fault := devices.unusable_gpu():
        return _unusable(fault)
    if settings.device == "mps" and not torch.backends.mps.is_available():
        return _unusable(GpuFault("MPS is not available on this machine", "use --device auto"))
    if used and torch.cuda.is_available():
        built = [int(digits) for arch in torch.cuda.get_arch_list() for digits in _digits(arch)]
        for index in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(index)
            if not any(each // 10 == major and each % 10 <= minor for each in built):
                text = f"torch {torch.__version__} has no kernels for sm_{major}{minor}"
                return Diagnosis("GPU", "fail", text, "Install a build of torch that has them.")
    return Diagnosis("GPU", "ok", f"{text}; torch {torch.__version__}")


def _digits(arch: str) -> list[str]:
    return re.findall(r"sm_(\d+)", arch)


def _model(
    settings: Settings, engine: str, groups: list[list[Gpu]], sharers: int
) -> Iterator[Diagnosis]:
    """First what a worker would say before it loads, and then whether the model fits."""
    try:
        early = list(checks.diagnoses(settings, engine))
        if not settings.is_gguf:
            for files in memory.checkpoints(settings):
                files.config()
    except Error as error:
        yield _unreadable(error)
        return
    yield from early
    if any(diagnosis.verdict == "fail" for diagnosis in early):
        return
    try:
        yield from _speed(settings, engine, groups)
        yield _fit(settings, engine, groups, sharers)
    except Error as error:
        if settings.is_gguf:
            yield _unreadable(error)
        else:  # vLLM runs some models that transformers cannot build
            text = f"its size is unknown ({error.message})"
            yield Diagnosis("Model", "warn", text, "Start a worker to see.")


def _speed(settings: Settings, engine: str, groups: list[list[Gpu]]) -> Iterator[Diagnosis]:
    """Whether quantization would be faster. It changes answers, so it is only ever advice."""
    if engine != "torch" or groups:
        return
    is_native = memory.on_cpu_kernels(memory.checkpoints(settings)[0], settings, on_gpu=False)
    if is_native and settings.quantization == "none":
        text = "on a CPU, --quantization int8 is faster, and changes answers very little"
        yield Diagnosis("Speed", "ok", text)
    elif not is_native and settings.quantization != "none":
        text = f"lmworker's CPU kernels do not run this model, so {settings.quantization} is slower"
        yield Diagnosis("Speed", "warn", text, "Leave quantization out, unless memory is short.")


def _unreadable(error: Error) -> Diagnosis:
    return Diagnosis("Model", "fail", error.message, "Check model, revision and HF_TOKEN.")


def _needs(settings: Settings, on_gpu: bool, engine: str) -> tuple[int, int]:
    """Bytes of weights, and of the least keys and values that hold a full context."""
    if settings.is_gguf:
        file = GgufFile(settings.model, settings.revision)
        slots, tokens = LlamaCpp.room(settings, file.context_length)  # it takes all at its start
        return os.path.getsize(file.path), slots * tokens * file.token_bytes
    return memory.weight_bytes(settings, on_gpu), memory.context_bytes(settings, on_gpu, engine)


def _fit(settings: Settings, engine: str, groups: list[list[Gpu]], sharers: int) -> Diagnosis:
    weights, context = _needs(settings, bool(groups), engine)
    if groups and all(gpu.memory for group in groups for gpu in group):
        total = min(sum(gpu.memory or 0 for gpu in group) for group in groups)
        free = min(sum(gpu.free or 0 for gpu in group) for group in groups)
    else:
        total = psutil.virtual_memory().total // sharers
        free = devices.free_main_memory() // sharers
    text = f"its weights take {size(weights)}"
    if context:
        text += f" and its context {size(context)}"
    if state := 0 if settings.is_gguf else memory.state_bytes(settings, bool(groups)):
        jobs = settings.max_jobs or default_capacity(on_cpu=not groups)
        text += f", with {size(jobs * state)} of recurrent state for {jobs} jobs"
        context += jobs * state
    text += f"; a worker has {size(total)}, of which {size(free)} are free"
    if weights + SPARE_BYTES > total:
        fix = "Take a smaller model or dtype, set --quantization, or take a quantized GGUF file."
        if groups and not settings.is_gguf:
            fix = checks.room_advice(settings, engine, weights)
        return Diagnosis("Model", "fail", text, fix)
    if weights + SPARE_BYTES > free:
        return Diagnosis(
            "Model", "warn", text, "Stop what holds the memory, unless it is this worker."
        )
    converted = memory.converted_bytes(settings) if engine == "torch" and not groups else 0
    if weights + converted + SPARE_BYTES > free:
        text += f"; loading may take {size(converted)} more, for weights that are converted first"
        return Diagnosis("Model", "warn", text, "Take a smaller model, or a quantized GGUF file.")
    if weights + context + SPARE_BYTES > free:
        return Diagnosis(
            "Model",
            "warn",
            text,
            "Lower max_context or max_jobs." if state else "Lower max_context.",
        )
    return Diagnosis("Model", "ok", text)
