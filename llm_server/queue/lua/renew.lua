#!lua flags=allow-oom
-- Extends a lease, and matches once more as a backstop. It also calls a roll of jobs that Redis counts as this
-- process's. The roll goes through the inbox, so it cannot overtake a job that is on its way.
-- ARGV: the process, the lease in ms (0 gives it up).
-- Returns 1 if a sweep is due.
--include match

local ROLL_CALL_SIZE = 256
local process, lease_ms = ARGV[1], tonumber(ARGV[2])
if not has_lease(process) then return no_lease() end
call('ZADD', K.leases, lease_ms > 0 and now() + lease_ms or 0, process)
tell(process, 'roll', '-', table.concat(call('SRANDMEMBER', K.jobs_of .. process, ROLL_CALL_SIZE), ' '))

local models = {}
for _, id in ipairs(state.waiting > 0 and lease_ms > 0 and call('HKEYS', K.backends) or {}) do
  if get_backend(id).owner == process then add_models(models, get_backend(id)) end
end
local more = match(models)
commit()
return math.max(more, math.min(1, call('ZCOUNT', K.leases, 0, now())))
