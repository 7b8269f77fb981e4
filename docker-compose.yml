# Two build waves of deploy/example, and a queue that scales alone. docs/deploy.md walks through it.
name: driftway

x-settings: &settings
  DW_DATABASE_URL: postgresql://driftway:${POSTGRES_PASSWORD:?Set it in .env}@postgres:5432/driftway
  DW_REDIS_URL: redis://:${REDIS_PASSWORD:?Set it in .env}@redis:6379/0
  DW_MIGRATE: "false"

x-blue: &blue
  context: .
  dockerfile: deploy/Dockerfile
  args: {EXAMPLE: blue, MARKER: blue}

x-green: &green
  context: .
  dockerfile: deploy/Dockerfile
  args: {EXAMPLE: green, MARKER: green}

x-service: &service
  restart: unless-stopped
  # The 25 s drain, plus time to return unfinished activities to the queue.
  stop_grace_period: 35s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    command: [postgres, -c, max_connections=200, -c, shared_buffers=256MB]
    environment:
      POSTGRES_USER: driftway
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    healthcheck:
      # Check over TCP, because a temporary server answers on the socket during initialization.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, driftway]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --maxmemory, 256mb, --maxmemory-policy, noeviction, --save, "",
              --requirepass, "${REDIS_PASSWORD:?Set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?Set it in .env}
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

  migrate:
    build: *blue
    command: ["db:migrate"]
    environment: *settings
    healthcheck: {disable: true}
    depends_on:
      postgres: {condition: service_healthy}

  blue:
    <<: *service
    build: *blue
    environment:
      <<: *settings
      DW_V2_CURRENT_COMPATIBILITY: blue
      DW_QUEUES: default

  green:
    <<: *service
    build: *green
    environment:
      <<: *settings
      DW_V2_CURRENT_COMPATIBILITY: green
      DW_QUEUES: default

  # The label activity is the same in every build, so one pool serves every wave.
  labels:
    <<: *service
    build: *green
    environment:
      <<: *settings
      DW_V2_CURRENT_COMPATIBILITY: ""
      DW_V2_SUPPORTED_COMPATIBILITIES: "*"
      DW_QUEUES: labels
      DW_ONLY: activities
      DW_THREAD_SLOTS: "4"

  console:
    <<: *service
    build: *green
    command: [console, --host, 0.0.0.0, --port, "8420"]
    environment:
      <<: *settings
      # Runs started from this container should not get the image's compatibility marker.
      DW_V2_CURRENT_COMPATIBILITY: ""
      # Without a token, the console refuses to start and explains how to generate one.
      DW_CONSOLE_TOKEN: ${DW_CONSOLE_TOKEN:-}
      DW_SERVICE_TOKEN: ${DW_SERVICE_TOKEN:-}
    ports: ["127.0.0.1:${CONSOLE_PORT:-8420}:8420"]
    healthcheck:
      test: [CMD, python, -I, -c, "import socket; socket.create_connection(('127.0.0.1', 8420))"]

volumes:
  postgres:
