#!lua
-- Admits a job, then starts or queues it. The only script that Redis refuses when it is out of memory.
-- ARGV: the job as JSON, its client's terms as JSON (a limit that is absent is lifted), the payload.
-- Returns {verdict, requests left this minute, ms until the minute ends, backend if it started at once}.
--include pausing
--include rate

local BACKGROUND_PRIORITY = -101

local job, terms, payload = cjson.decode(ARGV[1]), cjson.decode(ARGV[2]), ARGV[3]
if not has_lease(job.front) then return no_lease() end

job.share = job.share or job.client
local client, user = get_client(job.client), job.user ~= '' and get_client(person_id(job))

-- The answer tells of the rate that has least left.
local rated, left, window_ms, nearest_rate = {}, 0, 0, nil
for _, rate in ipairs({{'per_minute', client}, {'user_per_minute', user}}) do
  local name, record = rate[1], rate[2]
  if record and terms[name] then
    local own_left, own_ms = rate_window(record, terms[name])
    if not nearest_rate or own_left < left then nearest_rate, left, window_ms = name, own_left, own_ms end
    rated[#rated + 1] = record
  end
end
if call('SISMEMBER', K.jobs_of .. job.front, job.id) == 1 then return {'accepted', left, window_ms, ''} end

local function answer(verdict)
  if verdict ~= nearest_rate then
    for _, record in ipairs(rated) do record.window_used = record.window_used + 1 end
    left = left - 1
  end
  if verdict ~= 'accepted' and job.has_blob then call('UNLINK', K.blob .. job.id) end
  commit()
  return {verdict, math.max(left, 0), window_ms, job.backend or ''}
end

-- Drops the newest job of whoever in `crowd` has most waiting at the lowest priority, and returns nothing.
-- If that is the newcomer's own side, as it is in a tie, it returns `limit` instead.
local function shed(limit, crowd, own, lists)
  local worst = call('ZRANGE', crowd, -1, -1, 'WITHSCORES')
  local is_tie = tonumber(call('ZSCORE', crowd, own)) >= tonumber(worst[2])
  local victim = get_job(call('ZRANGE', lists .. (is_tie and own or worst[1]), -1, -1)[1])
  if victim.id == job.id or not is_sheddable(victim) then return limit end
  drop_waiting(victim)
  tell(victim.front, M.shed, victim.id, limit)
end

-- Background work and live work are counted apart, so neither takes the other's place.
local function refusal()
  if user and terms.user_requests and user.waiting > terms.user_requests then return 'user_requests' end
  if terms.client_bytes and client.bytes > terms.client_bytes then return 'client_bytes' end
  -- The last tenth is kept for clients that hold little, so that a few large ones cannot lock everyone out.
  local bytes = job.background and state.background_bytes or state.bytes - state.background_bytes
  if terms.queue_bytes and bytes > terms.queue_bytes * (client.bytes > terms.queue_bytes / 500 and 0.9 or 1) then
    return 'queue_bytes'
  end
  if terms.client_requests and client.waiting > terms.client_requests then
    if not client.has_users then return 'client_requests' end
    return shed('client_requests', K.crowd_of .. job.client, job.user, K.waiting_of .. job.client .. '|')
  end
  local waiting = job.background and state.background or state.waiting - state.background
  if terms.queue_requests and waiting > terms.queue_requests then
    return job.background and 'queue_requests' or shed('queue_requests', K.crowd, job.client, K.waiting_of)
  end
end

if nearest_rate and left <= 0 then return answer(nearest_rate) end

local route = get_route(job.model)
local has_new_limits = client.limit ~= terms.running or (user and user.limit ~= terms.user_running)
client.limit, get_client(job.share).weight = terms.running, terms.weight
if user then user.limit, client.has_users = terms.user_running, true end
if has_new_limits then try_gates(job) end
if job.background then job.priority = BACKGROUND_PRIORITY end
job.seq, job.submitted, job.charged, job.pool = next_seq(), now(), 0, route.pool
job.warm_wait_ms = terms.warm_wait_ms
if route.has_choice then job.sizes, job.opening = terms.prefix_sizes, terms.opening_bytes else job.hashes = nil end
note_visit(job)
call('SADD', K.jobs_of .. job.front, job.id)

-- With nobody to overtake, entering the sorted sets and leaving them at once would change nothing.
if client.waiting == 0 and not (next(opened) or state.has_strays) and is_below_limits(job)
  and call('EXISTS', K.turns .. job.pool) == 0 then
  local backend, hold_ms = choose_backend(job, call('ZRANGE', K.open .. job.pool, 0, -1))
  if backend and not hold_ms then
    dispatch(job, backend, payload)
    return answer('accepted')
  end
end

call('HSET', K.payloads, job.id, payload)
enqueue(job)
match({[job.pool] = true})
local is_waiting = call('HEXISTS', K.payloads, job.id) == 1
local verdict = is_waiting and refusal()
if verdict then
  drop_waiting(get_job(job.id))
elseif is_waiting and not job.background and lowest_pausable_priority(job.pool) == BACKGROUND_PRIORITY then
  reclaim(job.pool)
end
return answer(verdict or 'accepted')
