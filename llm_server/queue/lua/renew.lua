#!lua flags=allow-oom
-- Extends a lease, and lists some of the jobs that Redis counts as this process's. The list goes through the
-- inbox, so it cannot overtake a job that is on its way. It reads no job, so that a damaged one cannot cost a lease.
-- ARGV: the process, the lease in ms (0 gives it up).
-- Returns 1 if a sweep is due.
--include base

local JOBS_TO_RECONCILE = 256
local process, lease_ms = ARGV[1], tonumber(ARGV[2])
if not has_lease(process) then return no_lease() end
save_clock()
call('ZADD', K.leases, lease_ms > 0 and now() + lease_ms or 0, process)
tell(process, M.reconcile, '-', table.concat(call('SRANDMEMBER', K.jobs_of .. process, JOBS_TO_RECONCILE), ' '))
for _, ends in ipairs({K.leases, K.window_ends}) do
  if call('ZCOUNT', ends, 0, now()) > 0 then return 1 end
end
return 0
