# REDIS_PASSWORD=... FLOWER_LOGIN=name:password docker compose up
# Both can go in a .env file. The Redis password is part of a URL: use letters and digits.

x-redis-url: &redis-url redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD}@redis:6379/0

services:
  redis:
    image: redis:7
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?set REDIS_PASSWORD}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set REDIS_PASSWORD}
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    restart: unless-stopped

  worker:
    build: .
    environment:
      LMWORKER_REDIS_URL: *redis-url
      LMWORKER_MODEL: ${LMWORKER_MODEL:-}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - cache:/home/lmworker/.cache
    depends_on:
      redis:
        condition: service_healthy
    # The worker's own grace is 20 s, and handing its jobs over takes a few more.
    stop_grace_period: 35s
    restart: unless-stopped

  flower:
    build: .
    command: [celery, flower]
    environment:
      CELERY_BROKER_URL: *redis-url
      FLOWER_BASIC_AUTH: ${FLOWER_LOGIN:?set FLOWER_LOGIN to name:password}
    ports:
      - 127.0.0.1:5555:5555
    depends_on:
      redis:
        condition: service_healthy
    restart: unless-stopped

volumes:
  redis:
  cache:
