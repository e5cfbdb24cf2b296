#!lua flags=allow-oom
-- Clears up after one process whose lease has ended, or else after windows that have, a little at a time.
-- Returns 1 if it should be called again.
--include jobs

local JOBS_PER_SWEEP, WINDOWS_PER_SWEEP = 200, 200
local LONGEST_STOP_MS = 600000  -- for which a dead daemon's engines could still matter

local lapsed = call('ZRANGE', K.leases, 0, now(), 'BYSCORE')
local process = lapsed[1]
if not process then
  local ended = call('ZRANGE', K.window_ends, 0, now(), 'BYSCORE', 'LIMIT', 0, WINDOWS_PER_SWEEP)
  if #ended == 0 then return 0 end
  call('ZREM', K.window_ends, unpack(ended))
  call('HDEL', K.used, unpack(ended))
  return 1
end

-- Take the lead and the backends from every lapsed process first, so that no freed slot goes to one of them.
for _, other in ipairs(lapsed) do call('ZADD', K.leases, 0, other) end
if not has_lease(string.match(call('GET', K.leader) or '-', '^%S+')) then call('DEL', K.leader, K.forecast) end
for _, backend in ipairs(all_backends()) do
  if backend.owner and not has_lease(backend.owner) then disown(backend, false) end
end

for _, id in ipairs(call('SPOP', K.jobs_of .. process, JOBS_PER_SWEEP)) do
  local job = get_job(id)
  if job and job.daemon == process then
    tell(job.front, M.lost, id)
    end_job(job)
  elseif job then
    cancel(job)
  end
end
if call('EXISTS', K.jobs_of .. process) == 1 then return 1 end

local last_beat, report = tonumber(call('ZSCORE', K.heartbeats, process)) or now(), call('HGET', K.residents, process)
if report then
  call('HSET', K.left_residents, process, string.format('%.0f\n%s', last_beat, string.match(report, '\n(.*)')))
  call('PEXPIRE', K.left_residents, LONGEST_STOP_MS)
end
for _, key in ipairs({K.residents, K.orders}) do call('HDEL', key, process) end
for _, key in ipairs({K.leases, K.heartbeats}) do call('ZREM', key, process) end
call('SREM', K.silent, process)
call('UNLINK', K.inbox .. process)
tell_leader(M.left, process, now() - last_beat)
tell_everyone(M.cluster)
return 1
