#!lua flags=allow-oom
-- Pauses a reply wherever a waiting job is owed its slot, in the pools of some backends.
-- ARGV: the daemon, then as JSON: those backends, each with whether it has no time for pauses just now; its jobs
-- that cannot be paused just now; those that can again.
-- Returns the ms until another call is worth making, or 0 if nothing is in sight.
--include state

-- Most calls find nothing to do, and defining the rest would be most of their cost.
if state.waiting == 0 and ARGV[3] == '[]' and ARGV[4] == '[]' and not string.find(ARGV[2], 'true') then return 0 end
--include pausing

local pools = {}
local function own_jobs(ids)
  local jobs = {}
  for _, id in ipairs(cjson.decode(ids)) do
    local job = get_job(id)
    if job and job.daemon == ARGV[1] and job.pausable then jobs[#jobs + 1], pools[job.pool] = job, true end
  end
  return jobs
end

for _, job in ipairs(own_jobs(ARGV[3])) do
  end_pause(job)
  call('ZREM', K.pausable .. job.pool, job.id)
  job.yields_to = nil
  save_job(job)
end
for _, job in ipairs(own_jobs(ARGV[4])) do offer_to_pause(job) end
if ARGV[4] ~= '[]' then match(pools) end  -- the spare slot may no longer be needed

for id, keeps_jobs in pairs(cjson.decode(ARGV[2])) do
  local backend = get_backend(id)
  if backend and keeps_jobs then backend.keeps_jobs_until, changed_backends[id] = now() + ANSWER_MS, backend end
  if backend then add_pools(pools, backend) end
end
local soonest
for pool in pairs(state.waiting > 0 and pools or {}) do
  local ms = reclaim(pool)
  soonest = ms and math.min(soonest or ms, ms) or soonest
end
commit()
return soonest or 0
