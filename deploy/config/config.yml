# The config that compose.yaml mounts. Saved changes apply at once. docs/reference/settings.md has every setting.
cluster:
  - backend_url: http://host.docker.internal:8000  # an engine on the host, listening beyond loopback

auth_required: true  # make a key with: docker compose exec llm-server llm-server keys add NAME

# Behind nginx on the host, whose connections arrive from Docker's bridge:
# trusted_proxies: [172.16.0.0/12]
