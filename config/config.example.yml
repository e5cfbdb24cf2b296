# yaml-language-server: $schema=config.schema.json
#
# Every setting. Values are the defaults, but for the backend and what is commented out. All are optional:
# copy what you need to config/config.yml.
# A saved change applies within 2 s, except where it says "restart". ${NAME} reads an environment variable.

listen: 127.0.0.1:8400                 # restart. 0.0.0.0:8400 serves other machines, which need a key
web_processes: 1                       # restart. One uses at most one core
# data_dir: ./data                     # restart. Keys and usage. Default: the user's data directory
# redis_url: redis://127.0.0.1:6379    # restart. Omitted: `serve` runs a private Redis
# records_url: redis://127.0.0.1:6380  # restart. For keys and usage. Omitted: private under `serve`, else redis_url
log_format: text                       # restart. Or json

cluster:
  - backend_url: http://127.0.0.1:8000 # with or without /v1
    concurrent_gens: 8                 # default: what it reports, found from its load (vLLM, SGLang), or a guess
    reserved_slots: 0                  # kept for clients with nothing running, or a priority above 0
    # name: gpu1                       # for logs, usage and metrics. Default: its URL
    # mode: openai                     # or ollama, fastchat, vllm-demo, whisper.cpp. Default: recognised
    # api_key: ${BACKEND_KEY}
    # headers: {api-key: "${BACKEND_KEY}"}   # sent with every request
    # models: [llama-3]                # or {our-name: its-name}. Default: all that it lists
    # kind: chat                       # or embedding, rerank, transcription, speech, image; or {model: kind}
    # context_length: 8192             # default: what it reports
    # cache_tokens: 870000             # the size of its KV cache. Default: what it reports
    # continues_replies: true          # can it continue a partial reply? Default: by kind of engine
    # overflow_after: 20               # it takes a request only after this many seconds of waiting
    # hosted: true                     # a third party's. Default: true with overflow_after, or for public https
    # chat_template: ...               # Jinja, for vllm-demo and fastchat
    # start: vllm serve llama-3        # run on demand, with no shell. Text or a list. It needs `models`
    # stop: docker stop llama          # default: SIGTERM to its process group, then SIGKILL
    # devices: [gpu0]                  # backends that share one never run together
    # idle_stop: 600                   # seconds. null: only to make room for another
    # runs_on: gpu1                    # the host name, or --name, of the daemon that may run `start`. Default: any
    # max_loaded_models: 1             # for an engine that swaps models itself. Default: what it reports

# default_model: llama-3               # for a request that names none. Default: the caller's first model
aliases:
  # gpt-4o: llama-3
  # "claude-*": llama-3
  # precise: {model: llama-3, defaults: {temperature: 0}}
fallbacks:                             # for while none of a model's backends is up
  # llama-3: [llama-3-small]
priorities:                            # of a model or an alias, added to the caller's
  # precise: 10
prices:                                # for a million tokens, in any one currency. A model without one is free
  # "llama-*": {input: 0.20, cached: 0.02, output: 0.80}

limits:                                # null lifts one
  simultaneous_requests_per_ip: 32     # running; further requests wait
  queued_requests_per_ip: 2048         # waiting; further requests get 429
  requests_per_minute: 3000
  tokens_per_minute: null              # further requests wait. A cached token counts as a tenth, here and in quotas
  max_output_tokens: null              # clamps max_tokens, and fills it in where it is missing
  tokens_per_day_per_ip: null          # for clients without a key
  sockets_per_ip: 32                   # open websockets, in each front process
  body_mb: 32                          # one request; cannot be lifted

queue:
  max_requests: 4096                   # waiting; beyond this, the client with most waiting loses its newest
  max_mb: 512                          # all waiting requests, and all that one front process holds
  max_mb_per_client: 128

scheduler:
  affinity: true                       # send a conversation back to the backend that has it cached
  warm_wait: 2                         # the longest wait for that backend while another is free, in seconds
  pause: true                          # pause a long reply, and continue it later, to let in someone who is owed a slot
  swap_wait: 30                        # how long a request waits before a busy model must give up its device

batches:
  enabled: true                        # a batch's files put prompts and replies on the disk
  folder: batches                      # restart. Starts at data_dir. All fronts must share it
  max_file_mb: 200                     # one upload
  max_mb_per_client: 2048              # uploads and results
  max_mb: 20480
  keep_days: 30

responses:                             # stored and background Responses. They are written to batches.folder
  enabled: true
  keep_hours: 24
  max_mb_per_client: 64                # beyond this, a client's oldest are dropped
  max_mb: 256                          # and beyond this, the oldest of whoever has most

history:                               # ended requests, in the records' Redis: names and addresses, but no text
  keep_days: 14
  max_mb: 100                          # and never over a quarter of Redis's maxmemory

failover: true                         # continue a broken stream on another backend

timeouts:                              # seconds
  queue: 600                           # waiting for a slot
  first_token: 300
  between_tokens: 120
  plain_reply: 1800                    # a reply that the backend does not stream
  outage: 30                           # how long requests wait for a model that has no backend
  load: 300                            # for an engine or a model that is loaded on demand to be ready
  keep_alive: 10                       # how long a stream's headers wait for its first event; its longest silence
  client: 60                           # for a client to send its body, or to read more; an idle websocket
  drain: 30                            # for requests to finish after SIGTERM
  lease: 10                            # restart. How long a silent process keeps its slots

# auth_required: false                 # default: true beyond loopback, with sign_on, and once there has been a key
groups:
  # - name: cs101                      # takes every term of a key; its keys inherit those that they do not set
  #   tokens_per_month: 50000000       # quotas, budgets, per_model and weight are shared by the whole group
  #   share_cache: false               # true lets its members share one prefix cache
  #   admins: ["email:lecturer@uni.example"]  # sign-on rules or key:NAME; they manage its keys and see its usage
keys:
  # - name: alice
  #   key: ${ALICE_KEY}                # or key_sha256: its SHA-256 in hex
  #   group: cs101
  #   priority: 10                     # -100 to 100; larger goes first. Without a key: 0
  #   weight: 1                        # its share of tokens within a priority
  #   models: ["llama-*"]              # default: all
  #   limits:                          # each replaces its per-IP one; null lifts it
  #     simultaneous_requests: 4
  #     queued_requests: 16
  #     requests_per_minute: 60
  #     tokens_per_minute: 50000
  #     max_output_tokens: 2048
  #   tokens_per_day: 1000000
  #   tokens_per_month: 20000000
  #   budget_per_day: 2.50             # in the currency of `prices`
  #   budget_per_month: 20
  #   per_model:                       # those four, requests_per_minute and tokens_per_minute, for some models
  #     "llama-*": {tokens_per_day: 100000}
  #   expires: 2030-12-31
  #   per_user: false                  # true for a front end that sends all its users under this key
  #   each_user: {tokens_per_day: 200000}  # quotas and limits for each of those users, or each member of a group
  #   max_users: 2000                  # users that it may name in a month; further ones count as one
  #   overflow: true                   # false keeps its prompts from hosted backends
  #   joined: true                     # false keeps them from joined workers. Default: the same as overflow
  #   system: false                    # true lifts limits, and keeps it out of public figures
# anonymous_models: [llama-3]          # what clients without a key may use. Default: all
banned: []                             # addresses or CIDRs

# sign_on:                             # people sign in at /account and make their own keys
#   oidc:
#     issuer: https://login.example.com
#     client_id: llm-server
#     client_secret: ${OIDC_SECRET}
#     public_url: https://llm.example.com  # register PUBLIC_URL/account/callback with the provider
#     scopes: [openid, email, profile]
#     groups_claim: groups
#     trust_email: false
#   headers:                           # instead of oidc: what a proxy in trusted_proxies sends
#     user: X-Forwarded-User
#     name: X-Forwarded-Preferred-Username
#     email: X-Forwarded-Email
#     groups: X-Forwarded-Groups
#     separator: ","
#   allow: [staff, "email:*@example.com"]  # the provider's groups, or emails. "*" is everyone
#   admins: [llm-admins]
#   groups: {cs101-students: cs101}    # the first that matches
#   each_user: {tokens_per_day: 200000}
#   max_keys: 3
#   lapse_days: 90                     # keys stop working this long after the last sign-in
#   session_hours: 12

# admin_key: ${ADMIN_KEY}              # default: made at first start, in data_dir
# metrics_key: ${METRICS_KEY}          # opens /metrics and nothing else
# registration_key: ${REGISTRATION_KEY}  # lets FastChat workers register. They see users' prompts

join_tokens: []                        # for `llm-server join`. Their workers see users' prompts
  # - name: slurm
  #   token: ${JOIN_TOKEN}             # or token_sha256: its SHA-256
  #   models: ["qwen-*"]               # what its workers may serve
  #   max_workers: 64
  #   chat_template: null              # as a backend's

trusted_proxies: []                    # addresses or CIDRs whose X-Forwarded-For counts
allowed_hosts: []                      # further Host names for a keyless proxy on loopback
cors_origins: []                       # web pages on other origins that may call the API
separate_caches: true                  # keep each person's prefix cache apart
allow_media_urls: false                # let engines fetch images by URL
