# docker compose -f docker-compose.yml -f docker-compose.vllm.yml up --build
# A worker on vLLM's own image, for quantized checkpoints and for models that need several GPUs.
# For those, set LMWORKER_GPUS_PER_WORKER in .env. The host needs what docker-compose.gpu.yml needs.

services:
  worker:
    extends:
      file: docker-compose.gpu.yml
      service: worker
    image: lmworker-vllm
    build:
      target: vllm
      args:
        VLLM_IMAGE: ${VLLM_IMAGE:-vllm/vllm-openai:v0.32.0}
    # vLLM's processes and NCCL talk through /dev/shm, which Docker limits to 64 MB.
    # Only the part that is in use takes memory.
    shm_size: 16gb

volumes:
  claims:
    name: lmworker-claims
