# List your engines in config/config.yml beside this file, then: docker compose up -d --build
name: llm-server

services:
  llm-server:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: llm-server
    restart: unless-stopped
    ports:
      - "127.0.0.1:8400:8400"  # Docker's published ports bypass the host's firewall, so this one stays on loopback
    volumes:
      - ./config:/etc/llm-server:ro  # the folder: a mounted file would miss an editor's save by rename
      - data:/var/lib/llm-server
    extra_hosts:
      - host.docker.internal:host-gateway
    stop_grace_period: 75s  # timeouts.drain for the front, again for the daemon, and a margin
    ulimits:
      nofile: 65536  # every waiting request is an open connection
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true

volumes:
  data:
