# yaml-language-server: $schema=config.schema.json
#
# A site's usual settings. All are optional: copy what you need to config/config.yml.
# docs/reference/settings.md has every setting, with its default and its meaning.

listen: 127.0.0.1:8400

cluster:
  - backend_url: http://127.0.0.1:8000
    name: gpu1
    concurrent_gens: 8
    models: [llama-3]
  # - backend_url: http://127.0.0.1:9001  # an engine that is started on demand
  #   models: [coder]
  #   start: llama-server -m coder.gguf --alias coder --port 9001
  #   devices: [gpu0]
  # - backend_url: https://api.example.com/v1  # a hosted API, for long waits
  #   name: cloud
  #   api_key: ${CLOUD_KEY}
  #   models: {llama-3: meta/llama-3-70b}
  #   overflow_after: 20

default_model: llama-3
aliases:
  "claude-*": llama-3
  precise: {model: llama-3, defaults: {temperature: 0}}
fallbacks:
  # coder: [llama-3]
prices:
  # "llama-*": {input: 0.20, cached: 0.02, output: 0.80}

limits:
  simultaneous_requests_per_ip: 32
  requests_per_minute: 3000
timeouts:
  queue: 600

# Prompts and replies reach the disk only through these two.
batches:
  enabled: true
responses:
  enabled: true

groups:
  # - name: cs101
  #   tokens_per_month: 50000000
  #   each_user: {tokens_per_day: 200000, limits: {simultaneous_requests: 2}}
keys:
  # - name: alice
  #   key: ${ALICE_KEY}
  #   group: cs101
  #   expires: 2030-12-31
  #   limits: {tokens_per_minute: 50000}
  #   per_model:
  #     "llama-*": {budget_per_month: 20}
join_tokens:
  # - {name: slurm, token: "${JOIN_TOKEN}", models: ["qwen-*"]}

sign_on:
  # oidc:
  #   issuer: https://login.example.com
  #   client_id: llm-server
  #   client_secret: ${OIDC_SECRET}
  #   public_url: https://llm.example.com
  # allow: [staff, "email:*@example.com"]
  # groups: {cs101-students: cs101}

trusted_proxies: []
