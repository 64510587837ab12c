FROM python:3.11-slim

# The CPU build of torch. For CUDA, pass --build-arg TORCH_INDEX=https://pypi.org/simple
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /src/
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" -c /src/constraints.txt torch

COPY pyproject.toml README.md /src/
COPY src /src/src
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[worker,flower]" \
    && useradd --create-home lmworker \
    && install -d -o lmworker /home/lmworker/.cache

USER lmworker
CMD ["lmworker", "worker"]
