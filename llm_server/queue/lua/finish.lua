#!lua flags=allow-oom
-- Ends a running job, tells its front, and fills the slot.
-- ARGV: the daemon, the job, its total cost (empty: as charged so far), then headers and data for the front.
--include pausing
--include prefetch

local job = get_job(ARGV[2])
if not job or job.daemon ~= ARGV[1] then return end
if ARGV[4] then call('XADD', K.inbox .. job.front, 'NOMKSTREAM', '*', unpack(ARGV, 4)) end
local pools = end_running(job, tonumber(ARGV[3]) or job.charged, {})
if job.yields_to then hand_over(job) end
match(pools)
if job.yields_to then
  reclaim(job.pool)
elseif is_worth_prefetching(job, last_in_slot) then
  prefetch(last_in_slot)
end
commit()
