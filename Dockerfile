# Two images. BuildKit builds only the one that is asked for.
#   docker build .                 lmworker with its own engine: the last stage, and so the default
#   docker build --target vllm .   a worker on vLLM's image
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0

FROM ${VLLM_IMAGE} AS vllm

USER root
COPY constraints.txt pyproject.toml README.md /src/
COPY src /src/src
# vLLM pins older releases of transformers and llguidance than lmworker needs, so lmworker has an
# environment of its own, and only its program goes on PATH. vLLM uses the GPU, not this torch.
RUN python3 -m venv /opt/lmworker \
    && /opt/lmworker/bin/pip install --no-cache-dir -c /src/constraints.txt \
        --index-url https://download.pytorch.org/whl/cpu torch \
    && /opt/lmworker/bin/pip install --no-cache-dir -c /src/constraints.txt "/src[worker]" \
    && ln -s /opt/lmworker/bin/lmworker /usr/local/bin/lmworker

# Both images use the same volumes, so they need the same user id. Ubuntu may have it already.
RUN useradd --create-home --uid 1000 --non-unique lmworker \
    && install -d -o lmworker /home/lmworker/.cache /run/lmworker-claims

ENV HOME=/home/lmworker \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/home/lmworker/.cache/triton \
    VLLM_NO_USAGE_STATS=1 \
    LMWORKER_HEALTH_FILE=/tmp/lmworker.health

USER lmworker
WORKDIR /home/lmworker
HEALTHCHECK --interval=10s --start-period=30m CMD ["lmworker", "health"]
# The image's own entrypoint is `vllm serve`, which the worker starts itself.
ENTRYPOINT []
CMD ["lmworker", "worker"]


FROM python:3.11-slim AS lmworker

# torch's CPU build. Its CUDA build, from PyPI, brings its own CUDA libraries and needs only the
# host's driver, 580 or later: docker-compose.gpu.yml chooses that.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

# Triton compiles a small launcher as a worker starts on a GPU.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /src/
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" -c /src/constraints.txt torch

COPY pyproject.toml README.md /src/
COPY src /src/src
# A new volume takes the owner of the folder that it is mounted on.
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[worker,flower,gateway]" \
    && useradd --create-home --uid 1000 lmworker \
    && install -d -o lmworker /home/lmworker/.cache /run/lmworker-claims

# The NVIDIA runtime mounts nvidia-smi only for `utility`.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NUMBA_CACHE_DIR=/home/lmworker/.cache/numba \
    TRITON_CACHE_DIR=/home/lmworker/.cache/triton \
    LMWORKER_HEALTH_FILE=/tmp/lmworker.health

USER lmworker
WORKDIR /home/lmworker
HEALTHCHECK --interval=10s --start-period=30m CMD ["lmworker", "health"]
CMD ["lmworker", "worker"]
