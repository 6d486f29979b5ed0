# The server with PostgreSQL and Redis. See docs/guides/shared-server.md.
name: dooly

services:
  server:
    build: .
    restart: unless-stopped
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_started }
    environment:
      DATABASE_URL: postgresql://dooly:${POSTGRES_PASSWORD:?Set it in .env}@postgres/dooly
      CELERY_BROKER_URL: redis://:${REDIS_PASSWORD:?Set it in .env}@redis:6379/0
      # With no value, each is passed on from .env or the shell, and else stays unset.
      DOOLY_ALLOWED_HOSTS:
      DOOLY_HTTPS:
      DOOLY_REQUIRE_LOGIN:
      DOOLY_SEARCH_WORKERS:
      DOOLY_HOST_TIMEOUT_S:
      HF_TOKEN:
      HF_ENDPOINT:
    ports: ["${SERVER_ADDRESS:-127.0.0.1}:8000:8000"]
    volumes: [home:/data]

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: dooly
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=dooly]
      interval: 2s
      retries: 30
    volumes: [database:/var/lib/postgresql/data]

  redis:
    image: redis:7
    restart: unless-stopped
    # Nothing is saved, for the server sends again whatever the broker loses.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?Set it in .env}"]
    ports: ["${BROKER_ADDRESS:-127.0.0.1}:6379:6379"]

volumes:
  database:
  home:
