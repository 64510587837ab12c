# cp .env.example .env, fill it in, and then: docker compose up
# docs/deployment.md has the rest.

# Only the worker is given the whole of .env. The other services face a network, so each gets just
# the settings that it reads. A name with no value takes the shell's, or else that of .env.
x-environment: &environment
  LMWORKER_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}@redis:6379/0
  LMWORKER_CONFIG:
  LMWORKER_QUEUE:
  LMWORKER_KEY_PREFIX:
  LMWORKER_REDIS_WAIT:
  LMWORKER_EVENT_RETENTION:
  LMWORKER_RESULT_RETENTION:
  LMWORKER_KEEP_FAILED_REQUESTS:
  LMWORKER_MAX_QUEUE_LENGTH:
  LMWORKER_MAX_REQUEST_BYTES:
  LMWORKER_MAX_REQUEST_ITEMS:
  LMWORKER_MAX_MESSAGES:
  LMWORKER_MAX_STOP_STRINGS:
  LMWORKER_MAX_STOP_LENGTH:
  LMWORKER_MAX_GRAMMAR_BYTES:
  LMWORKER_MAX_IMAGES:
  LMWORKER_MAX_NESTING:
  LMWORKER_WEBHOOK_HOSTS:
  LMWORKER_LOG_LEVEL:
  LMWORKER_LOG_FORMAT:
  LMWORKER_LOG_CONTENT:

x-service: &service
  build: .
  init: true
  depends_on:
    redis:
      condition: service_healthy
  restart: unless-stopped

services:
  redis:
    image: redis:7
    command:
      - redis-server
      - --bind
      - 0.0.0.0
      - --port
      - "6379"
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}
    healthcheck:
      test: redis-cli -p 6379 ping | grep -q PONG
      interval: 2s
      start_period: 5m
    volumes:
      - redis:/data
    restart: unless-stopped

  worker:
    <<: *service
    command: [lmworker, worker]
    env_file:
      - path: .env
        required: false
    environment:
      <<: *environment
      LMWORKER_MODEL: ${LMWORKER_MODEL:-}
      LMWORKER_DTYPE: ${LMWORKER_DTYPE:-}
      LMWORKER_MAX_JOBS: ${LMWORKER_MAX_JOBS:-}
      LMWORKER_MAX_CONTEXT: ${LMWORKER_MAX_CONTEXT:-}
      LMWORKER_THREADS: ${LMWORKER_THREADS:-}
      LMWORKER_HEALTH_FILE: /tmp/lmworker.health
      HF_TOKEN: ${HF_TOKEN:-}
      # An empty value hides the secrets in .env that the worker does not read. An engine's
      # server, and any code that a model ships, would inherit them.
      REDIS_PASSWORD: ""
      FLOWER_LOGIN: ""
      LMWORKER_FLOWER_LOGIN: ""
      LMWORKER_API_KEYS: ""
    volumes:
      - cache:/home/lmworker/.cache
    # Docker shows "starting" while it loads, "healthy" once ready, and "unhealthy" if stuck.
    healthcheck:
      test: [CMD, lmworker, health]
      interval: 10s
      start_period: 30m
    # The worker's own grace is 20 s, and handing its jobs over takes up to 15 more.
    stop_grace_period: 35s

  flower:
    <<: *service
    command: [lmworker, flower, --host, 0.0.0.0, --port, "5555"]
    environment:
      <<: *environment
      LMWORKER_FLOWER_LOGIN: ${FLOWER_LOGIN:?set FLOWER_LOGIN in .env, as name:password}
    ports:
      - 127.0.0.1:5555:5555
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 10s

  metrics:
    <<: *service
    profiles: [metrics]
    command: [lmworker, metrics, --host, 0.0.0.0, --port, "9465"]
    environment: *environment
    ports:
      - 127.0.0.1:9465:9465
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9465/metrics')"]
      interval: 10s

  gateway:
    <<: *service
    profiles: [gateway]
    command: [lmworker, gateway, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *environment
      LMWORKER_API_KEYS:
      LMWORKER_ALLOW_ANONYMOUS:
      LMWORKER_CORS_ORIGINS:
      LMWORKER_KEEP_ALIVE:
      LMWORKER_ORPHAN_TIMEOUT:
      LMWORKER_MAX_FILE_BYTES:
      LMWORKER_MAX_BATCH_ROWS:
      LMWORKER_MAX_STORED_BYTES:
      LMWORKER_FILE_RETENTION:
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s

volumes:
  redis:
  cache:
