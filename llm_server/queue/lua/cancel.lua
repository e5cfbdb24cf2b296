#!lua flags=allow-oom
-- Withdraws a job that its front no longer wants.
-- ARGV: the front, the job.
--include jobs

local job = get_job(ARGV[2])
if job and job.front == ARGV[1] then
  cancel(job)
elseif not job then
  call('SREM', K.jobs_of .. ARGV[1], ARGV[2])  -- left by a submission that failed half way
end
