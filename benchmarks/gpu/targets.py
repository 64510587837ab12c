"""The steps of each target."""

import os
import shutil

from benchmarks.gpu import carry, figures
from benchmarks.gpu.run import ROOT

_PYTEST = ["pytest", "--confcutdir", "tests/gpu", "--verbose", "-p", "no:cacheprovider"]


def environment(options):
    """For every step: the checkout and what was carried come first, and nothing goes online."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("LMWORKER_")}
    own["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), str(carry.PACKAGES)])
    own["PATH"] = os.pathsep.join([str(carry.REDIS / "bin"), *os.get_exec_path()])
    own["PYTHONUNBUFFERED"] = "1"
    own["PYTHONFAULTHANDLER"] = "1"
    own["HF_HUB_OFFLINE"] = "1"
    own["HF_HUB_DISABLE_TELEMETRY"] = "1"
    own["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # An image can have many pytest plugins, and any of them could break on a carried package.
    own["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    own["PYTEST_PLUGINS"] = "pytest_timeout,xdist.plugin"
    if options.rehearse:
        own["CUDA_VISIBLE_DEVICES"] = ""
        own["OMP_NUM_THREADS"] = "1"
    return own


def kernels(run, options):
    """Each kernel against torch, and the engine against transformers."""
    if not _prepare(run, options):
        return
    if options.rehearse:
        # This finds a missing wheel that no test imports. A real image has conflicts of its own.
        run.step("dependencies", "pip", "check")
    marks = "" if options.rehearse else "not without_gpu"
    chosen = ["-m", marks, "-k", options.selection]
    # Most of the time on a GPU goes to Triton's compiler, which uses one core.
    processes = ["-n", "logical", "--maxprocesses", "8", "--dist", "worksteal"]
    processes += ["--max-worker-restart", "100"]
    run.step("tests", *_PYTEST, *processes, *chosen, "--durations", "10", "tests/gpu")


def job(run, options):
    """Streaming, a revoke and a takeover, through Redis and two workers. Then other families."""
    if not _prepare(run, options):
        return
    if _write_model(run, options, options.shape):
        chosen = [f"--model={options.models / options.shape}", "-k", options.selection]
        shown = ["--durations", "0", "--capture", "no"]
        run.step("tests", *_PYTEST, *shown, *chosen, "tests/gpu/main_job.py")
    for done, shape in enumerate(options.other_shapes):
        if _write_model(run, options, shape):
            _serve(run, options, shape, share=1 / (len(options.other_shapes) - done))


def _serve(run, options, shape, share):
    """One worker must have every fast path on, and finish some jobs. Its speed is reported."""
    path = run.folder / f"{shape}.jsonl"
    jobs = [1] if options.rehearse else options.jobs[:2]  # the interpreter is slow
    arguments = _contender_arguments(options, shape, path, jobs)
    run.step(shape, "benchmarks.gpu.contenders", figures.LMWORKER, *arguments, share=share)
    for figure in figures.read(path):
        run.results += f"- {shape}, {figure.jobs} jobs: {figure.tokens_per_s:,.0f} tokens/s\n"


def bench(run, options):
    """Throughput through the whole path, against the bandwidth limit and the peers."""
    if not _prepare(run, options):
        return
    path = run.folder / "figures.jsonl"
    arguments = _contender_arguments(options, options.shape, path, options.jobs)

    def measure(name, **limits):
        try:
            run.step(name, "benchmarks.gpu.contenders", name, *arguments, **limits)
        finally:
            run.results = figures.markdown(figures.read(path), options)

    measure(figures.LIMIT, share=0.1)
    has_model = _write_model(run, options, options.shape)
    if has_model:
        measure(figures.LMWORKER, share=0.6)
    peers = list(figures.GENERATE_BATCH)
    if has_model and shutil.which("vllm"):
        peers.insert(1, figures.VLLM)
    for done, peer in enumerate(peers):
        # A slow peer is no fault of ours, and it keeps the figures that it has.
        measure(peer, share=1 / (len(peers) - done), may_be_late=True)
    found = figures.read(path)
    run.check("every target has its figures", figures.can_judge(found, options.jobs))
    run.check("the peers choose lmworker's first tokens", figures.answers_agree(found))


def embed(run, options):
    """Embeddings through the whole path, beside sentence-transformers if that is installed."""
    if not _prepare(run, options):
        return
    load = ["--device", "cuda", "--texts", 8192, "--rounds", options.rounds]
    if options.rehearse:
        load = ["--device", "cpu", "--no-native-kernels", "--texts", 4, "--rounds", 1]
    _report_on(run, "benchmarks.embedding", "--model", "random", *load)


def adapters(run, options):
    """Jobs over eight adapters, against a worker with the base model on the same GPU."""
    if not (_prepare(run, options) and _write_model(run, options, options.shape)):
        return
    load = ["--device", "cuda"]
    if options.rehearse:
        load = ["--jobs", 2, "--worker-module", "tests.gpu.interpreter"]
    load += ["--tokens", options.tokens, "--rounds", options.rounds, "--quantization", "none"]
    _report_on(run, "benchmarks.adapters", "--model", options.models / options.shape, *load)


def _report_on(run, module, *arguments):
    path = run.folder / "figures.md"
    if run.step("benchmark", module, "--report", path, *arguments):
        run.results = path.read_text()


def _prepare(run, options):
    if not run.step("unpack", "benchmarks.gpu.carry", "unpack"):
        return False
    return run.step("machine", "benchmarks.gpu.machine", "cpu" if options.rehearse else "cuda")


def _contender_arguments(options, shape, path, jobs):
    arguments = ["--figures", path, "--shape", shape, "--jobs", *jobs]
    arguments += ["--model", options.models / shape]
    arguments += ["--tokens", options.tokens, "--rounds", options.rounds]
    if options.rehearse:
        arguments += ["--worker-module", "tests.gpu.interpreter"]
    return arguments


def _write_model(run, options, shape):
    folder = options.models / shape
    return run.step(f"weights of {shape}", "benchmarks.gpu.checkpoint", shape, folder, share=0.5)


TARGETS = {"kernels": kernels, "job": job, "bench": bench, "embed": embed, "adapters": adapters}
