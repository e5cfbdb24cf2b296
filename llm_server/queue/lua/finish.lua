#!lua flags=allow-oom
-- Ends a running job, and tells its front.
-- ARGV: the daemon, the job, what it used (empty: as charged so far), then headers and data for the front.
--include jobs

local job = get_job(ARGV[2])
if not job or job.daemon ~= ARGV[1] then return end
if ARGV[4] then call('XADD', K.inbox .. job.front, 'NOMKSTREAM', '*', unpack(ARGV, 4)) end
end_job(job, ARGV[3])
