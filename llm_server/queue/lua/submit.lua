#!lua
-- Admits a job, then starts or queues it. The only script that Redis refuses when it is out of memory.
-- ARGV: the job as JSON, its client's terms as JSON (a limit that is absent is lifted), the payload.
-- Returns {verdict, requests left this minute, ms until the minute ends, backend if it started at once}.
--include endings
--include rate

local job, terms, payload = cjson.decode(ARGV[1]), cjson.decode(ARGV[2]), ARGV[3]
if not has_lease(job.front) then return no_lease() end

local client = get_client(job.client)
local left, window_ms = 0, 0
if terms.per_minute then left, window_ms = rate_window(client, terms.per_minute) end
if call('SISMEMBER', K.jobs_of .. job.front, job.id) == 1 then return {'accepted', left, window_ms, ''} end

local function answer(verdict)
  if verdict == 'accepted' and terms.per_minute then
    client.window_used, left = client.window_used + 1, left - 1
  elseif verdict ~= 'accepted' and job.has_blob then
    call('UNLINK', K.blob .. job.id)
  end
  commit()
  return {verdict, math.max(left, 0), window_ms, job.backend or ''}
end

-- The newest job of the client with most waiting at the lowest priority. In a tie, the newcomer's own.
local function job_to_shed()
  local worst = call('ZRANGE', K.crowd, -1, -1, 'WITHSCORES')
  local is_tie = tonumber(call('ZSCORE', K.crowd, job.client)) >= tonumber(worst[2])
  return call('ZRANGE', K.waiting_of .. (is_tie and job.client or worst[1]), -1, -1)[1]
end

local function refusal()
  if terms.client_requests and client.waiting > terms.client_requests then return 'client_requests' end
  if terms.client_bytes and client.bytes > terms.client_bytes then return 'client_bytes' end
  -- The last tenth is kept for clients that hold little, so that a few large ones cannot lock everyone out.
  if terms.queue_bytes and state.bytes > terms.queue_bytes * (client.bytes > terms.queue_bytes / 500 and 0.9 or 1) then
    return 'queue_bytes'
  end
  if terms.queue_requests and state.waiting > terms.queue_requests then
    local victim = get_job(job_to_shed())
    if victim.id == job.id then return 'queue_requests' end
    drop_waiting(victim)
    tell(victim.front, M.shed, victim.id)
  end
end

if terms.per_minute and left <= 0 then return answer('per_minute') end

local models = {[job.model] = true}
if client.limit ~= terms.running and client.waiting > 0 then
  for _, lane in ipairs(call('SMEMBERS', K.lanes_of .. job.client)) do models[parse_lane(lane).model] = true end
end
client.limit, client.weight = terms.running, terms.weight
job.seq, job.submitted, job.charged, job.lane = next_seq(), now(), 0, lane_name(job)
if job.hashes then find_warm_backend(job, terms.prefix_sizes, terms.warm_wait_ms) end
call('SADD', K.jobs_of .. job.front, job.id)

-- With nobody to overtake, entering the sorted sets and leaving them at once would change nothing.
if client.waiting == 0 and is_below_limit(client) and call('EXISTS', K.lanes .. job.model) == 0 then
  local backend, should_hold = choose_backend(job, call('ZRANGE', K.open .. job.model, 0, -1))
  if backend and not should_hold then
    dispatch(job, backend, payload)
    return answer('accepted')
  end
end

call('HSET', K.payloads, job.id, payload)
enqueue(job, true)
match(models)
local verdict = call('HEXISTS', K.payloads, job.id) == 1 and refusal()
if verdict then drop_waiting(get_job(job.id)) end
return answer(verdict or 'accepted')
