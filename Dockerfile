FROM python:3.11-slim

# torch's CPU build. Its CUDA build, from PyPI, brings its own CUDA libraries and needs only the
# host's driver: docker-compose.gpu.yml chooses that.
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
    && useradd --create-home lmworker \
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
