# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build --scale worker=8
# Every replica sees every GPU, and claims one that is free. The host needs the NVIDIA Container
# Toolkit, and driver 580 or later unless .env has another TORCH_INDEX. To use only some GPUs,
# replace `count` with `device_ids: ["0", "3"]`.

services:
  worker:
    image: lmworker-cuda
    pull_policy: build
    build:
      args:
        TORCH_INDEX: ${TORCH_INDEX:-https://pypi.org/simple}
    environment:
      LMWORKER_DEVICE: cuda
      LMWORKER_CLAIMS_DIR: /run/lmworker-claims
    volumes:
      - claims:/run/lmworker-claims
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  # It has a fixed name, so that the workers of several projects on one host share it.
  claims:
    name: lmworker-claims
