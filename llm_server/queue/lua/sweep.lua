#!lua flags=allow-oom
-- Clears up after one process whose lease has ended, or else after rates and quotas that have, a little at a time.
-- Returns 1 if it should be called again.
--include endings

local JOBS_PER_SWEEP, LIMITS_PER_SWEEP = 200, 200

local function take_ended(ends)
  local ended = call('ZRANGE', ends, 0, now(), 'BYSCORE', 'LIMIT', 0, LIMITS_PER_SWEEP)
  if #ended > 0 then call('ZREM', ends, unpack(ended)) end
  return ended
end

local function sweep_limits()
  local quotas, rates = take_ended(K.quota_ends), take_ended(K.rate_ends)
  for _, name in ipairs(quotas) do call('UNLINK', K.quota .. name, K.reservations .. name) end
  for _, id in ipairs(rates) do pcall(get_client, id) end  -- commit() lets those expire that are still idle
  commit()
  return math.min(1, #quotas + #rates)
end

local process = call('ZRANGE', K.leases, 0, now(), 'BYSCORE', 'LIMIT', 0, 1)[1]
if not process then return sweep_limits() end

-- Take the backends from every lapsed process first, so that no freed slot goes to one of them.
local lapsed = {}
for _, other in ipairs(call('ZRANGE', K.leases, 0, now(), 'BYSCORE')) do
  lapsed[other] = true
  call('ZADD', K.leases, 0, other)
end
for _, id in ipairs(call('HKEYS', K.backends)) do
  local backend = get_backend(id)
  if backend.owner and lapsed[backend.owner] then
    backend.unowned_since = now()
    set_availability(backend, 'owner', nil)
  end
end

local pools = {}
for _, id in ipairs(call('SPOP', K.jobs_of .. process, JOBS_PER_SWEEP)) do
  local job = get_job(id)
  if job and job.daemon == process then
    tell(job.front, M.lost, id)
    end_running(job, job.charged, pools)
  elseif job then
    cancel(job)
  end
end
if call('EXISTS', K.jobs_of .. process) == 0 then
  call('ZREM', K.leases, process)
  call('UNLINK', K.inbox .. process)
  tell_everyone(M.cluster)
end
match(pools)
commit()
return 1
