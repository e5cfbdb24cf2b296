#!lua flags=allow-oom
-- Withdraws a job that its front no longer wants.
-- ARGV: the front, the job.
--include endings

local job = get_job(ARGV[2])
if job and job.front == ARGV[1] then
  cancel(job)
  commit()
end
